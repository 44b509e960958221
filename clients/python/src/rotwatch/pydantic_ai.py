"""A capability for Pydantic AI: `Agent(model, capabilities=[Rotwatch("coder")])`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import ModelRequestContext

from .client import Call, Client
from .prompt import Part, Usage, as_text

# A message's place in the history, and a part's place in the message. None for what can't be replaced.
_Place = tuple[int, int] | None


class Rotwatch(Client, AbstractCapability[Any]):  # type: ignore[misc, unused-ignore]
    @cached_property
    def _open_calls(self) -> dict[str | None, Call]:
        """By run. A call begins in one hook and ends in another."""
        return {}

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        # An earlier attempt is still open if another capability has asked for a retry.
        await self._close_call(ctx, asyncio.CancelledError())
        places, parts = zip(*_parts(request_context), strict=True)
        call = self._open_calls[ctx.run_id] = await self.call(
            parts,
            model=request_context.model.model_name,
            session_id=ctx.conversation_id,
            max_output_tokens=(request_context.model_settings or {}).get("max_tokens"),
        ).__aenter__()
        messages: list[Any] = list(request_context.messages)
        for place, text in call.replacements.items():
            message, index = places[place]
            edited = list(messages[message].parts)
            edited[index] = replace(edited[index], content=text)
            messages[message] = replace(messages[message], parts=edited)
        return replace(request_context, messages=messages)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        if call := self._open_calls.get(ctx.run_id):
            usage = response.usage
            call.usage = Usage(
                usage.input_tokens,
                usage.output_tokens,
                usage.cache_read_tokens,
                usage.cache_write_tokens,
                usage.details.get("reasoning_tokens", 0),
            )
        return response

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        try:
            response = await handler(request_context)
        except BaseException as error:
            await self._close_call(ctx, error)
            raise
        await self._close_call(ctx, None)
        return response

    async def _close_call(self, ctx: RunContext[Any], error: BaseException | None) -> None:
        if call := self._open_calls.pop(ctx.run_id, None):
            # With usage the model has answered, and the error is a hook's.
            await call.__aexit__(None, None if call.usage else error, None)


def _parts(request: ModelRequestContext) -> Iterator[tuple[_Place, Part]]:
    parameters = request.model_request_parameters
    yield None, Part("system", "\n\n".join(part.content for part in parameters.instruction_parts or ()))
    tools = [[it.name, it.description, it.parameters_json_schema] for it in parameters.function_tools]
    yield None, Part("tools", as_text(tools) if tools else "")
    arguments: dict[str, object] = {}
    for number, message in enumerate(request.messages):
        if message.kind == "response":
            yield None, Part("reply", "")
        for index, part in enumerate(message.parts):
            place = number, index
            if part.part_kind == "system-prompt":
                yield None, Part("system", part.content)
            elif part.part_kind == "user-prompt":
                pieces = [part.content] if isinstance(part.content, str) else part.content
                yield place, Part("user", "\n".join(it for it in pieces if isinstance(it, str)))
            elif part.part_kind == "text":
                yield place, Part("reply", part.content)
            elif part.part_kind == "tool-call":
                arguments[part.tool_call_id] = part.args
            # A result with a `tool_kind` has a shape that the framework or the provider relies on.
            elif part.part_kind == "tool-return" and not part.tool_kind:
                id, text = part.tool_call_id, part.model_response_str()
                failed = part.outcome in ("failed", "retried")
                yield place, Part("result", text, part.tool_name, id, arguments.get(id), failed)
