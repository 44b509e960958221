"""Asks the daemon before each model call, and tells it about the call afterwards."""

import asyncio
import atexit
import inspect
import logging
import os
import threading
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from .connection import Backlog, Connection
from .conversation import COMPACTIONS, Conversation, Plan
from .prompt import Json, Part, Usage, by_chunk_id, prefixes
from .tracing import Marker

log = logging.getLogger("rotwatch")

# Past this many, the longest idle is forgotten. If it returns, it is described to the daemon afresh.
SESSIONS = 4096

# Sync and async share their logic, as a generator. It yields a request to wait for, or a text to summarize.
_Steps = Generator[Future[Json | None] | str, Any, None]


@dataclass
class _Session:
    id: str
    conversation: Conversation = field(default_factory=Conversation)
    backlog: Backlog = field(default_factory=Backlog)
    is_busy: bool = False
    failed: bool = False
    model: Json | None = None
    # The fingerprint of the latest prompt, if the session has no id from its caller.
    prompt: str | None = None
    time: float = 0


class Client:
    """Watches one kind of agent. Any number of its conversations may share it, on any threads.

    `token` is the daemon's ingest token, by default from `ROTWATCH_HTTP__INGEST_TOKEN`. `timeout` bounds
    each wait for the daemon, in seconds. `context_window` is for a model that the daemon doesn't know.
    `summarize` gets the text that a compaction removes, and returns what to keep of it.
    """

    def __init__(
        self,
        agent_id: str,
        *,
        url: str = "http://127.0.0.1:7411",
        token: str | None = None,
        timeout: float = 2,
        context_window: int | None = None,
        labels: Mapping[str, str] | None = None,
        summarize: Callable[[str], str | Awaitable[str]] | None = None,
    ) -> None:
        if not agent_id:
            raise ValueError("agent_id must not be empty")
        self._connection = Connection(url, token or os.environ.get("ROTWATCH_HTTP__INGEST_TOKEN"), timeout)
        self._agent_id = agent_id
        self._identity = {"agent_id": agent_id, "agent_name": agent_id, "labels": dict(labels or {})}
        self._context_window, self._summarize = context_window, summarize
        self._sessions: dict[str, _Session] = {}
        self._lock = threading.Lock()
        _connections.add(self._connection)

    def call(
        self,
        parts: Iterable[Part],
        *,
        model: str | None = None,
        session_id: str | None = None,
        max_output_tokens: int | None = None,
    ) -> "Call":
        """Put `with` or `async with` on this around a model call. `parts` is the whole, unedited prompt.

        Without a `session_id`, a prompt belongs to the conversation whose last prompt it continues.
        """
        about = {"model": model or "unknown", "context_window": self._context_window}
        return Call(self, by_chunk_id(parts), session_id, about, max_output_tokens)

    def end(self, session_id: str, outcome: Literal["success", "failure"] | None = None) -> None:
        """Closes a session now, with its outcome. Otherwise it closes when it has been idle for long."""
        self._run(self._end(session_id, outcome))

    async def aend(self, session_id: str, outcome: Literal["success", "failure"] | None = None) -> None:
        await self._arun(self._end(session_id, outcome))

    def _end(self, session_id: str, outcome: str | None) -> _Steps:
        with self._lock:
            session = self._sessions.pop(session_id, None) or _Session(session_id)
        yield self._send(session, [{"type": "session_ended", "outcome": outcome}], "events")

    def _take(self, session_id: str | None, parts: dict[str, Part]) -> _Session:
        chain = prefixes(parts)
        lengths = {prefix: length for length, prefix in enumerate(chain)}

        def overlap(session: _Session) -> int:
            length = 0 if session.is_busy or session.prompt is None else lengths.get(session.prompt, 0)
            # The same prompt again is a retry if the call failed, and otherwise another conversation.
            return length if length < len(chain) - 1 or session.failed else 0

        with self._lock:
            session = self._sessions.get(session_id, _Session(session_id)) if session_id else None
            # Calls that run at once under one id are different contexts, as parallel sub-agents are.
            if session is None or session.is_busy:
                session = max(self._sessions.values(), key=overlap, default=None)
                if session is None or not overlap(session):
                    session = _Session(uuid.uuid4().hex)
                session.prompt = chain[-1]
            session.is_busy = True
            self._sessions.pop(session.id, None)
            self._sessions[session.id] = session
            if len(self._sessions) > SESSIONS:
                del self._sessions[next(iter(self._sessions))]
        return session

    def _send(self, session: _Session, events: list[Json], route: str) -> Future[Json | None]:
        return self._connection.send(session.backlog, self._stamp(session, events), route)

    def _stamp(self, session: _Session, events: list[Json]) -> list[Json]:
        # The daemon orders a session's events by time, so a clock that steps back mustn't show.
        session.time = max(session.time + 0.001, time.time())
        stamp = {**self._identity, "session_id": session.id, "timestamp": session.time}
        return [event | stamp | {"event_id": uuid.uuid4().hex} for event in events]

    def _run(self, steps: _Steps) -> None:
        answer: object = None
        while (step := _advance(steps, answer)) is not None:
            try:
                if isinstance(step, Future):
                    answer = step.result(self._connection.timeout)
                elif inspect.isawaitable(answer := self._summarize and self._summarize(step)):
                    answer = asyncio.run(asyncio.wait_for(answer, None))
            except Exception as error:  # noqa: BLE001 (`summarize` may raise anything)
                answer = None
                self._warn(step, error)

    async def _arun(self, steps: _Steps) -> None:
        answer: object = None
        while (step := _advance(steps, answer)) is not None:
            try:
                if isinstance(step, Future):
                    answer = await asyncio.wait_for(asyncio.wrap_future(step), self._connection.timeout)
                elif self._summarize:
                    answer = await asyncio.to_thread(self._summarize, step)
                    answer = await answer if inspect.isawaitable(answer) else answer
            except Exception as error:  # noqa: BLE001 (`summarize` may raise anything)
                answer = None
                self._warn(step, error)

    def _warn(self, step: object, error: Exception) -> None:
        if isinstance(step, Future):
            self._connection.warn("timed out")
        else:
            log.warning("evicting with no summary, since `summarize` failed: %r", error)


class Call:
    """One model call. Send the prompt with its `replacements`, and then set `usage`."""

    def __init__(
        self, client: Client, parts: dict[str, Part], session_id: str | None, model: Json, output: int | None
    ) -> None:
        self._client, self._parts, self._model, self._output = client, parts, model, output
        self._wanted_id = session_id
        self.replacements: dict[int, str] = {}
        """New texts for parts, by their place in the prompt. No part is ever taken out."""
        self.report: Json | None = None
        """The daemon's answer, if one came."""
        self.usage: Usage | None = None

    @property
    def session_id(self) -> str:
        return self._session.id

    def __enter__(self) -> Self:
        try:
            self._client._run(self._before())
        except BaseException:
            self._release(failed=True)
            raise
        self._marker = Marker(self._client._agent_id)
        return self

    async def __aenter__(self) -> Self:
        try:
            await self._client._arun(self._before())
        except BaseException:
            self._release(failed=True)
            raise
        self._marker = Marker(self._client._agent_id)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._client._run(self._after(error))

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._client._arun(self._after(error))

    def _before(self) -> _Steps:
        session = self._session = self._client._take(self._wanted_id, self._parts)
        conversation = session.conversation
        restate, session.backlog.was_dropped = session.backlog.was_dropped, False
        events = conversation.begin(self._parts, restate)
        # What was evicted stays so, whatever becomes of this request.
        self.replacements = conversation.replacements()
        yield from self._ask(events, names_model=session.model != self._model)
        if self.report and conversation.is_forgotten(self.report):
            yield from self._ask(conversation.restate(), names_model=True)
        if self.report:
            plan, results = conversation.plan(self.report)
            if plan:
                summary = yield from self._summary(plan)
                results += conversation.follow(plan, summary)
                self.replacements = conversation.replacements()
            self._client._connection.queue(session.backlog, self._client._stamp(session, results))

    def _ask(self, events: list[Json], names_model: bool) -> _Steps:
        # A request needs an event, and a retry has no other news.
        if names_model or not events:
            self._session.model = self._model
            events = [{"type": "model_changed", **self._model}, *events]
        self.report = yield self._client._send(self._session, events, "advice")

    def _summary(self, plan: Plan) -> Generator[str, Any, str]:
        # Other advice removes what is wrong or repeated, which a summary would bring back.
        if not self._client._summarize or plan.advice["action"] not in COMPACTIONS:
            return ""
        removed = "\n\n".join(plan.texts.values())
        summary = (yield removed) or ""
        if not isinstance(summary, str) or len(summary) > len(removed) / 2:
            log.warning("evicting with no summary, since `summarize` gave no text of half the length or less")
            return ""
        return summary

    def _after(self, error: BaseException | None) -> _Steps:
        self._marker.close()
        session, model = self._session, self._model | {"max_output_tokens": self._output}
        try:
            sent = self._client._send(
                session, session.conversation.finish(model, self.usage, error), "events"
            )
        finally:
            self._release(failed=error is not None)
        # A daemon that has just failed to answer isn't waited for twice, nor is any by a cancelled call.
        if self.report and isinstance(error, Exception | None):
            yield sent

    def _release(self, failed: bool) -> None:
        self._session.conversation.release()
        self._session.failed, self._session.is_busy = failed, False


def _advance(steps: _Steps, answer: object) -> Future[Json | None] | str | None:
    try:
        return steps.send(answer)
    except StopIteration:
        return None
    except Exception:
        # Such as an answer that isn't a report. Watching an agent must never stop it.
        log.warning("going on without rotwatch", exc_info=True)
        return None


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


@atexit.register
def _send_the_rest() -> None:
    for connection in list(_connections):
        connection.flush()
