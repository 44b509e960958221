"""Connects a LangChain agent to rotwatch. Copy this file into your project."""

import json
import logging
import threading
import time
import urllib.request
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from standardwebhooks import Webhook, WebhookVerificationError

Json = dict[str, Any]
log = logging.getLogger("rotwatch")

EVICTED = "[Removed to save context. Fetch it again if you need it.]"
KINDS = {"system": "system", "human": "message", "ai": "reply"}


class Inbox(ThreadingHTTPServer):
    """Takes the webhooks of `rotwatch trigger`, for all the agents of a process."""

    request_queue_size = 64

    def __init__(self, port: int, secret: str) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.verifier = Webhook(secret)
        self.agents: dict[tuple[str, str], Rotwatch] = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def take(self, key: str, report: Json) -> int:
        """Returns the HTTP status. Anything but 2xx tells rotwatch that the advice failed."""
        agent = self.agents.get((report["agent_id"], report["session_id"]))
        if agent is None:
            return 404
        [advice] = report["recommendations"]
        if not advice.get("evict"):
            return 422
        # A retry has the same key, and so changes nothing.
        agent.advice.setdefault(key, advice)
        return 202


class _Handler(BaseHTTPRequestHandler):
    server: Inbox

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        try:
            report = self.server.verifier.verify(body, dict(self.headers))
            status = self.server.take(self.headers["webhook-id"], report)
        except WebhookVerificationError:
            status = 401
        self.send_response(status)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)


class Rotwatch(AgentMiddleware):  # type: ignore[misc, unused-ignore]
    """Reports one session's context to the daemon at `url`, and evicts what it is advised to.

    A message's `response_metadata["rotwatch"]` may hold any field of a `chunk` event, such as the
    `task_id` that it came from. Pass the system prompt as a message, so that it is reported too.
    """

    def __init__(self, url: str, identity: Json, context_window: int, token: str | None = None) -> None:
        super().__init__()
        self.url, self.identity, self.context_window = url, identity, context_window
        self.headers = {"authorization": f"Bearer {token}"} if token else {}
        self.provenance: Json = {}
        self.advice: dict[str, Json] = {}
        self.followed: set[str] = set()
        self.reported: set[str] = set()
        self.evicted: set[str] = set()

    def start_task(self, task_id: str, stage_id: str) -> None:
        self.provenance = {"task_id": task_id, "stage_id": stage_id}
        self.send({"type": "task_started", **self.provenance})

    def end(self, outcome: str) -> None:
        self.send({"type": "session_ended", "outcome": outcome})

    def before_model(self, state: AgentState[Any], runtime: Any) -> Json:
        """Between two calls is the one safe moment to change the context."""
        messages = {chunk_id(message): message for message in state["messages"]}
        arguments = {
            call["id"]: call["args"]
            for message in messages.values()
            if isinstance(message, AIMessage)
            for call in message.tool_calls
        }
        events = [
            self.describe(messages[id], arguments.get(id)) for id in messages if id not in self.reported
        ]
        self.reported.update(messages)

        stubs = []
        for key, advice in self.advice.copy().items():
            if key in self.followed:
                continue
            self.followed.add(key)
            named = [id for id in advice["evict"] if id in messages and id not in self.evicted]
            self.evicted.update(named)
            # The message stays, emptied: a provider refuses a tool call that has no result.
            stubs += [messages[id].model_copy(update={"content": EVICTED}) for id in named]
            if named and advice["action"] == "compact_context":
                kept = [id for id in messages if id not in self.evicted]
                events.append(
                    {"type": "compacted", "kept_chunk_ids": kept, "recommendation_id": advice["id"]}
                )
            elif named:
                events.append({"type": "chunks_removed", "chunk_ids": named})
        self.send(*events)
        return {"messages": stubs}

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        call = {"type": "llm_call", "context_window": self.context_window}
        try:
            response = handler(request)
        except ContextOverflowError:
            self.send({**call, "error": "context_overflow"})
            raise
        reply = response.result[0]
        if isinstance(reply, AIMessage) and (usage := reply.usage_metadata):
            counts = {"input_tokens": usage["input_tokens"], "output_tokens": usage["output_tokens"]}
            self.send(
                {**call, **counts, "call_id": reply.id, "model": reply.response_metadata.get("model_name")}
            )
        return response

    def describe(self, message: AnyMessage, arguments: Json | None) -> Json:
        if isinstance(message, ToolMessage):
            return {
                "type": "tool_call",
                "tool": message.name or "unknown",
                "call_id": message.tool_call_id,
                "arguments": arguments,
                "result": message.text,
                "error": message.status == "error",
            }
        return {
            "type": "chunk",
            "chunk_id": message.id,
            "kind": KINDS.get(message.type, "message"),
            "text": message.text,
            **self.provenance,
            **message.response_metadata.get("rotwatch", {}),
        }

    def send(self, *events: Json) -> None:
        """A daemon that is down costs the agent a warning, and nothing more."""
        stamped = [
            {**self.identity, **e, "event_id": str(uuid.uuid4()), "timestamp": time.time()} for e in events
        ]
        request = urllib.request.Request(f"{self.url}/v1/events", json.dumps(stamped).encode(), self.headers)
        try:
            urllib.request.urlopen(request, timeout=10).close()
        except OSError as error:
            log.warning("can't send events to %s: %s", self.url, error)


def chunk_id(message: AnyMessage) -> str:
    return str(message.tool_call_id if isinstance(message, ToolMessage) else message.id)
