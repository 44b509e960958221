"""Middleware for LangChain: `create_agent(model, tools, middleware=[Rotwatch("coder")])`."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, AnyMessage, SystemMessage, ToolMessage
from langgraph.config import get_config

from .client import Call, Client
from .prompt import Part, Usage, as_text


class Rotwatch(Client, AgentMiddleware):  # type: ignore[misc, unused-ignore]
    """List it last, so that it sees what other middleware does to the prompt."""

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        with self._call_for(request) as call:
            response = handler(_edited(request, call.replacements))
            call.usage = _usage(response)
            return response

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        async with self._call_for(request) as call:
            response = await handler(_edited(request, call.replacements))
            call.usage = _usage(response)
            return response

    def _call_for(self, request: ModelRequest[Any]) -> Call:
        config = get_config().get("configurable", {})
        # A nested agent inherits the thread's id, but has a context of its own.
        thread = None if "|" in config.get("checkpoint_ns", "") else config.get("thread_id")
        names = (getattr(request.model, field, None) for field in ("model_name", "model", "model_id"))
        return self.call(
            _parts(request),
            model=next((name for name in names if isinstance(name, str)), None),
            session_id=None if thread is None else str(thread),
            max_output_tokens=getattr(request.model, "max_tokens", None),
        )


# The system prompt and the tools come before the messages.
_FIRST_MESSAGE = 2


def _parts(request: ModelRequest[Any]) -> Iterator[Part]:
    yield Part("system", request.system_message.text if request.system_message else "")
    tools = [it if isinstance(it, dict) else [it.name, it.description] for it in request.tools]
    yield Part("tools", as_text(tools) if tools else "")
    calls: dict[str | None, Any] = {}
    for message in request.messages:
        if isinstance(message, AIMessage):
            calls |= {call["id"]: call for call in message.tool_calls}
            yield Part("reply", message.text)
        elif isinstance(message, ToolMessage):
            call = calls.get(message.tool_call_id, {})
            tool, failed = call.get("name") or message.name or "", message.status == "error"
            yield Part("result", message.text, tool, message.tool_call_id, call.get("args"), failed)
        else:
            yield Part("system" if isinstance(message, SystemMessage) else "user", message.text)


def _edited(request: ModelRequest[Any], replacements: dict[int, str]) -> ModelRequest[Any]:
    messages = list(request.messages)
    for place, text in replacements.items():
        messages[place - _FIRST_MESSAGE] = _with_text(messages[place - _FIRST_MESSAGE], text)
    return request.override(messages=messages)


def _with_text(message: AnyMessage, text: str) -> AnyMessage:
    if isinstance(message, ToolMessage) or isinstance(message.content, str):
        return message.model_copy(update={"content": text})
    # Other blocks, such as tool calls and signed reasoning, must stay as they are and where they are.
    blocks = [{"type": "text", "text": it} if isinstance(it, str) else it for it in message.content]
    first = next(place for place, block in enumerate(blocks) if block.get("type") == "text")
    later = [block for block in blocks[first:] if block.get("type") != "text"]
    return message.model_copy(update={"content": [*blocks[:first], blocks[first] | {"text": text}, *later]})


def _usage(response: ModelResponse[Any]) -> Usage | None:
    reply = next((message for message in response.result if isinstance(message, AIMessage)), None)
    if not reply or not (usage := reply.usage_metadata):
        return None
    cache: Mapping[str, Any] = usage.get("input_token_details", {})
    # Where Anthropic splits its writes by lifetime, LangChain sets their total to 0.
    brief, hour = (cache.get(f"ephemeral_{time}_input_tokens") or 0 for time in ("5m", "1h"))
    return Usage(
        usage["input_tokens"],
        usage["output_tokens"],
        cache.get("cache_read", 0),
        cache.get("cache_creation") or brief + hour,
        usage.get("output_token_details", {}).get("reasoning", 0),
        hour,
    )
