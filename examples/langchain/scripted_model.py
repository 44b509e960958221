"""A stand-in for a provider: OpenAI's chat API on loopback, with a script in place of a model."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

WINDOW = 32_000
PAGES = 24


def answer(messages: list[dict[str, Any]]) -> tuple[int, dict[str, Any]]:
    """Asks for one page after another, and refuses a prompt that doesn't fit."""
    tokens = sum(4 + len(message.get("content") or "") // 4 for message in messages)
    if tokens > WINDOW:
        problem = f"prompt is too long: {tokens} tokens, and the limit is {WINDOW}"
        return 400, {"error": {"code": "context_length_exceeded", "message": problem}}
    page = 1 + sum(message["role"] == "tool" for message in messages)
    reply: dict[str, Any] = {"role": "assistant", "content": "The outage began with a full disk."}
    if page <= PAGES:
        function = {"name": "read_log", "arguments": json.dumps({"page": page})}
        reply["content"] = f"Reading page {page}."
        reply["tool_calls"] = [{"id": f"page-{page}", "type": "function", "function": function}]
    return 200, {
        "id": str(uuid.uuid4()),
        "model": "scripted",
        "choices": [
            {"index": 0, "message": reply, "finish_reason": "tool_calls" if page <= PAGES else "stop"}
        ],
        "usage": {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10},
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, body = answer(request["messages"])
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


def start() -> str:
    """Returns the base URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
