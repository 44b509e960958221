"""A model wrapper for the OpenAI Agents SDK: `Agent(name, model=Rotwatch("coder").watch(model))`."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from agents import Model, ModelResponse, ModelSettings, MultiProvider, get_current_trace

from .client import Client
from .prompt import Json, Part, Usage, as_text

log = logging.getLogger("rotwatch")


class Rotwatch(Client):
    def watch(self, model: Model | str) -> Model:
        """Agents that hand off to each other stay one session if their models come from one `Rotwatch`."""
        return _Watched(self, model)


class _Watched(Model):  # type: ignore[misc, unused-ignore]
    def __init__(self, client: Client, model: Model | str) -> None:
        self._client, self._given = client, model
        # The SDK reads this name too, to choose default settings.
        self.model = model if isinstance(model, str) else getattr(model, "model", None)

    @cached_property
    def _inner(self) -> Model:
        """A name is looked up at first use, as the SDK does, so that the API key may be set later."""
        return MultiProvider().get_model(self._given) if isinstance(self._given, str) else self._given

    async def get_response(
        self,
        system_instructions: str | None,
        input: Any,
        model_settings: Any,
        tools: Any,
        *rest: Any,
        **more: Any,
    ) -> ModelResponse:
        async with self._call_for(system_instructions, input, model_settings, tools, more) as call:
            input = _edited(input, call.replacements)
            response = await self._inner.get_response(
                system_instructions, input, model_settings, tools, *rest, **more
            )
            call.usage = _usage(response.usage)
            return response

    async def stream_response(
        self,
        system_instructions: str | None,
        input: Any,
        model_settings: Any,
        tools: Any,
        *rest: Any,
        **more: Any,
    ) -> AsyncIterator[Any]:
        async with self._call_for(system_instructions, input, model_settings, tools, more) as call:
            input = _edited(input, call.replacements)
            async for event in self._inner.stream_response(
                system_instructions, input, model_settings, tools, *rest, **more
            ):
                if event.type == "response.completed" and event.response.usage:
                    call.usage = _usage(event.response.usage)
                yield event

    def get_retry_advice(self, request: Any) -> Any:
        return self._inner.get_retry_advice(request)

    async def close(self) -> None:
        await self._inner.close()

    def _get_request_settings(self, settings: ModelSettings, **more: Any) -> ModelSettings:
        return self._inner._get_request_settings(settings, **more)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._inner._cleanup_on_run_end(owner)

    def _call_for(
        self, system: str | None, input: Any, settings: Any, tools: Any, more: Json
    ) -> AbstractAsyncContextManager[Any]:
        if more.get("previous_response_id") or more.get("conversation_id"):
            log.warning("going on without rotwatch, which can't edit a history that the provider keeps")
            return nullcontext(SimpleNamespace(replacements={}))
        return self._client.call(
            _parts(system, input, tools),
            model=self.model,
            session_id=getattr(get_current_trace(), "group_id", None),
            max_output_tokens=settings.max_tokens,
        )


# The system prompt and the tools come before the items.
_FIRST_ITEM = 2


def _parts(system: str | None, input: str | list[Json], tools: list[Any]) -> Iterator[Part]:
    yield Part("system", system or "")
    schemas = [
        [getattr(it, key, None) for key in ("name", "description", "params_json_schema")] for it in tools
    ]
    yield Part("tools", as_text(schemas) if schemas else "")
    calls: dict[str, Json] = {}
    for item in [{"role": "user", "content": input}] if isinstance(input, str) else input:
        kind, role = item.get("type") or "message", item.get("role")
        if kind == "function_call_output":
            call = calls.get(id := item["call_id"], {})
            yield Part("result", _text(item["output"]), call.get("name", ""), id, call.get("arguments"))
        elif kind == "message" and role in ("system", "developer"):
            yield Part("system", _text(item.get("content")))
        elif kind == "message":
            yield Part("reply" if role == "assistant" else "user", _text(item.get("content")))
        else:
            # With no text it is never replaced: reasoning, calls and hosted tools' items stay whole.
            if kind == "function_call":
                calls[item["call_id"]] = item
            yield Part("result" if kind.endswith("_output") else "reply", "", kind)


def _text(content: str | list[Json] | None) -> str:
    return (
        content if isinstance(content, str) else "\n".join(it["text"] for it in content or () if "text" in it)
    )


def _edited(input: Any, replacements: dict[int, str]) -> Any:
    if not replacements:
        return input
    items = list(input)
    for place, text in replacements.items():
        item = items[place - _FIRST_ITEM]
        if "output" in item:
            change: Json = {"output": text}
        elif item["role"] == "assistant" and not isinstance(item["content"], str):
            change = {"content": [{"type": "output_text", "text": text, "annotations": []}]}
        else:
            change = {"content": text}
        items[place - _FIRST_ITEM] = item | change
    return items


def _usage(usage: Any) -> Usage:
    return Usage(
        usage.input_tokens,
        usage.output_tokens,
        cache_read_tokens=getattr(usage.input_tokens_details, "cached_tokens", 0),
        reasoning_tokens=getattr(usage.output_tokens_details, "reasoning_tokens", 0),
    )
