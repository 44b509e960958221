"""Carries events to the daemon, and keeps those that haven't arrived."""

import http.client
import itertools
import json
import logging
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from urllib.parse import urlsplit

from .prompt import Json

log = logging.getLogger("rotwatch")

# One request stays well within the daemon's limits on a body, and on how far back it knows a resend.
BATCH_BYTES = 4 << 20
BATCH_EVENTS = 1000
BACKLOG_BYTES = 64 << 20


class Backlog:
    """One session's undelivered events, by `event_id`."""

    def __init__(self) -> None:
        self.events: dict[str, bytes] = {}
        self.was_dropped = False
        # Its last delivery failed, and no other is under way.
        self.is_stranded = False


_Line = tuple[Backlog, str, bytes]


class Connection:
    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError(f"url must be like http://127.0.0.1:7411, not {url!r}")
        if not 0 < timeout <= 60:
            raise ValueError(f"timeout must be above 0 and at most 60 seconds, not {timeout}")
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("token must be printable ASCII, with no line end")
        self.timeout = timeout
        self._address, self._host = address, address.netloc.rpartition("@")[2]
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._lock = threading.RLock()
        self._waiting: dict[Backlog, None] = {}
        self._bytes = 0
        self._problem = ""

    def queue(self, backlog: Backlog, events: list[Json]) -> None:
        if not events:
            return
        lines = {it["event_id"]: json.dumps(it, ensure_ascii=False).encode(errors="replace") for it in events}
        with self._lock:
            backlog.events.update(lines)
            self._waiting[backlog] = None
            self._bytes += sum(map(len, lines.values()))
            while self._bytes > BACKLOG_BYTES:
                oldest = next(iter(self._waiting))
                log.warning("dropped %d events, since too many are undelivered", len(oldest.events))
                oldest.was_dropped = True
                self._forget(oldest, list(oldest.events))

    def send(self, backlog: Backlog, events: list[Json], route: str) -> Future[Json | None]:
        """Sends `events` after the rest of `backlog`. Gives the answer, or None if there was none.

        It has a thread of its own: a socket's timeout bounds neither a name lookup nor a trickling
        answer, and in a pool one conversation would wait behind the others.
        """
        with self._lock:
            self.queue(backlog, events)
            lines = self._take([backlog])
        future: Future[Json | None] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            arrived, answer = self._deliver(lines, route)
            future.set_result(answer)
            if arrived:
                # A conversation that ended during an outage has no later call to carry its events.
                with self._lock:
                    stranded = self._take([it for it in self._waiting if it.is_stranded])
                self._deliver(stranded, "events")

        threading.Thread(target=work, name="rotwatch", daemon=True).start()
        return future

    def flush(self) -> None:
        """Uses no thread, since a process that is exiting can start none."""
        with self._lock:
            lines = self._take(list(self._waiting))
        if not self._deliver(lines, "events")[0]:
            log.warning("rotwatch at %s didn't get the last events", self._host)

    def warn(self, problem: str) -> None:
        """Once for each outage, and again if its cause changes."""
        if problem != self._problem:
            self._problem = problem
            log.warning("going on without rotwatch at %s: %s", self._host, problem)

    def _take(self, backlogs: list[Backlog]) -> list[_Line]:
        for backlog in backlogs:
            backlog.is_stranded = False
        return [(backlog, id, line) for backlog in backlogs for id, line in backlog.events.items()]

    def _deliver(self, lines: list[_Line], route: str) -> tuple[bool, Json | None]:
        """Whether all arrived, and the last answer."""
        deadline, answer = time.monotonic() + self.timeout, None
        while lines:
            sizes = itertools.accumulate(len(line) for _, _, line in lines[:BATCH_EVENTS])
            count = max(1, sum(size <= BATCH_BYTES for size in sizes))
            body = b"\n".join(line for _, _, line in lines[:count])
            try:
                answer = self._post(route if count == len(lines) else "events", body, deadline)
            except (OSError, ValueError, http.client.HTTPException) as error:
                self.warn(str(error))
                for backlog, _, _ in lines:
                    backlog.is_stranded = True
                return False, None
            with self._lock:
                for backlog, id, _ in lines[:count]:
                    self._forget(backlog, [id])
            lines = lines[count:]
        if route == "advice":
            self._problem = ""
        return True, answer

    def _post(self, route: str, body: bytes, deadline: float) -> Json | None:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        secure = self._address.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        with closing(connect(self._host, timeout=left)) as connection:
            query = f"?timeout={self.timeout}" if route == "advice" else ""
            path = f"{self._address.path.rstrip('/')}/v1/{route}{query}"
            connection.request("POST", path, body, self._headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        if response.status in (400, 413):
            # The same events would be refused again, and would hold up all that follow.
            log.warning("rotwatch at %s refused events: %s", self._host, text[:300])
            return None
        if response.status != 200:
            raise ConnectionError(f"status {response.status}: {text[:300]}")
        answer: Json = json.loads(text)
        return answer

    def _forget(self, backlog: Backlog, ids: list[str]) -> None:
        self._bytes -= sum(len(backlog.events.pop(id, b"")) for id in ids)
        if not backlog.events:
            self._waiting.pop(backlog, None)
