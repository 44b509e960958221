"""A stand-in for a provider: OpenAI's chat API on loopback, with a script in place of a model."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

WINDOW = 32_000
PAGES = 12
ANSWER = "The outage began with a full disk."


def read_log(page: int) -> str:
    """Returns one page of the service's log."""
    return "\n".join(
        f"worker_{page}_{line} finished the nightly export without any trouble" for line in range(200)
    )


def refusal(messages: list[Json], tokens: int) -> Json | None:
    """Refuses what a provider would: a prompt that doesn't fit, or a call that is parted from its result."""
    if tokens > WINDOW:
        problem = f"prompt is too long: {tokens} tokens, and the limit is {WINDOW}"
        return {"code": "context_length_exceeded", "message": problem}
    unanswered: list[str] = []
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool" and message["tool_call_id"] in unanswered and message["content"]:
            unanswered.remove(message["tool_call_id"])
        elif message["role"] == "tool" or unanswered:
            return {"code": "invalid_request", "message": "each tool call needs one result, right after it"}
        else:
            unanswered = [call["id"] for call in message.get("tool_calls") or ()]
    return None


def reply(model: str, messages: list[Json]) -> Json:
    """Asks for PAGES more pages after each message from the user."""
    roles = [message["role"] for message in messages]
    if (page := 1 + roles.count("tool")) > PAGES * roles.count("user"):
        return {"role": "assistant", "content": ANSWER}
    function = {"name": "read_log", "arguments": json.dumps({"page": page})}
    # Some servers number each reply's calls from zero.
    id = "call_0" if model == "scripted-local" else f"call_{uuid.uuid4().hex}"
    call = {"index": 0, "id": id, "type": "function", "function": function}
    return {
        "role": "assistant",
        "content": f"Nothing so far, so I will read page {page}.",
        "tool_calls": [call],
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        messages, streams = request["messages"], request.get("stream")
        tokens = sum(4 + len(str(message.get("content") or "")) // 4 for message in messages)
        if error := refusal(messages, tokens):
            return self.answer(400, "application/json", json.dumps({"error": error}))
        message = reply(request["model"], messages)
        finish = "tool_calls" if "tool_calls" in message else "stop"
        body = {
            "id": str(uuid.uuid4()),
            "object": "chat.completion.chunk" if streams else "chat.completion",
            "created": 1,
            "model": request["model"],
            "choices": [{"index": 0, "delta" if streams else "message": message, "finish_reason": finish}],
            "usage": {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10},
        }
        if streams:
            return self.answer(200, "text/event-stream", f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n")
        self.answer(200, "application/json", json.dumps(body))

    def answer(self, status: int, content_type: str, body: str) -> None:
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


def start() -> str:
    """Returns the base URL."""
    server = _Server(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
