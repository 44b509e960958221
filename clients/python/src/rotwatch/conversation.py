"""One context: the events that describe it, and what advice has taken out of it. No I/O."""

import itertools
import json
import logging
import uuid
from dataclasses import asdict, dataclass, replace

from .prompt import Json, Part, Usage, as_text

log = logging.getLogger("rotwatch")

EVICTED = "[Removed to save context.]"
TOO_LARGE = "[Removed: this result is too large for the context. Ask for less at a time.]"
SUMMARY = "[Removed to save context. This is a summary of it and of earlier removals.]\n"

COMPACTIONS = ("compact_context", "immediate_context_reset")
EVICTIONS = ("evict_chunks", "truncate_context")
# Keeps an event below the daemon's 16 MiB, even if every character needs an escape.
TEXT_CHARS = 1_000_000
# The most ids that the daemon takes in one list.
LISTED_CHUNKS = 16_384
# Sizes are estimates, so a prompt counts as fitting only up to this share of the limit.
SAFE_SHARE = 0.9


@dataclass
class Plan:
    """A recommendation to follow, and the texts that it removes, by chunk id in the prompt's order."""

    advice: Json
    texts: dict[str, str]


class Conversation:
    def __init__(self) -> None:
        self._parts: dict[str, Part] = {}
        self._seen: set[str] = set()
        self._replaced: dict[str, str] = {}
        # Whether each listed recommendation is still to be acted on, by its id and attempt.
        self._listed: dict[tuple[str, int], bool] = {}
        self._handled: set[tuple[str, int]] = set()
        self._awaits_answer = self._missed_answer = False
        self._expects_reply = False
        self._least_sequence = 0

    def begin(self, parts: dict[str, Part], restate: bool) -> list[Json]:
        """The events that bring the daemon up to this prompt."""
        self._parts = parts
        # More turns than we saw were made before a restart, or by another process.
        is_new_reply = (part.kind == "reply" and id not in self._seen for id, part in parts.items())
        restate |= sum(new for new, _ in itertools.groupby(is_new_reply)) > self._expects_reply
        self._missed_answer, self._awaits_answer = self._awaits_answer or restate, True
        gone = list(self._seen.union(parts) if restate else self._seen.difference(parts))
        events: list[Json] = [
            {"type": "chunks_removed", "chunk_ids": gone[start : start + LISTED_CHUNKS]}
            | ({"tokens_after": 0} if restate else {})
            for start in range(0, len(gone), LISTED_CHUNKS)
        ]
        self._replaced = {id: text for id, text in self._replaced.items() if id in parts}
        unread, answered = set(self._unread()), False
        for id, part in parts.items():
            answered |= part.kind == "reply"
            if part.kind == "result" and id in unread and id not in self._seen:
                events.append(_tool_call(id, part))
            elif (restate or id not in self._seen) and self._is_present(id):
                # The daemon takes a `reply` as counted by its call, which a restated one isn't.
                kinds = {
                    "user": "message" if answered else "task",
                    "reply": "message" if restate else "reply",
                    "result": "tool_result",
                }
                events.append(self._chunk(id, kinds.get(part.kind, part.kind)))
        self._seen, self._expects_reply = set(parts), False
        return events

    def restate(self) -> list[Json]:
        return self.begin(self._parts, restate=True)

    def is_forgotten(self, report: Json) -> bool:
        """Whether the session has expired or lost its state. Each call adds a report, so the count shows."""
        least, self._least_sequence = self._least_sequence, int(report["sequence"])
        return self._least_sequence < least

    def plan(self, report: Json) -> tuple[Plan | None, list[Json]]:
        """The first new advice that can be followed, and the results of what came before it."""
        results: list[Json] = []
        listed = {(advice["id"], advice["attempt"]): advice for advice in report["recommendations"]}
        # Advice that is new since an answer went missing may have triggered in that answer.
        self._listed = {
            key: advice["trigger"] or self._listed.get(key, self._missed_answer)
            for key, advice in listed.items()
        }
        self._awaits_answer = False
        if report["policy"]["mode"] != "enforce":
            return None, results
        for key, advice in listed.items():
            if not self._listed[key] or key in self._handled:
                continue
            self._handled.add(key)
            log.info("%s: %s", advice["action"], advice["reason"])
            followed = advice["action"] in COMPACTIONS + EVICTIONS
            if followed and (texts := self._removable(advice, report)):
                return Plan(advice, texts), results
            results.append(_result(advice, "failed" if followed else "skipped"))
        return None, results

    def follow(self, plan: Plan, summary: str) -> list[Json]:
        unread = set(self._unread())
        self._replaced |= {id: TOO_LARGE if id in unread else EVICTED for id in plan.texts}
        events = [_result(plan.advice, "applied")]
        if plan.advice["action"] in COMPACTIONS:
            kept = [id for id in self._parts if self._is_present(id)][-LISTED_CHUNKS:]
            events += [{"type": "compacted", "kept_chunk_ids": kept, "recommendation_id": plan.advice["id"]}]
        else:
            events += [{"type": "chunks_removed", "chunk_ids": list(plan.texts)}]
        if summary:
            # In a tool's result, what tools said doesn't gain the authority of the user's words.
            results = [id for id in plan.texts if self._parts[id].kind == "result"]
            holder = (results or list(plan.texts))[-1]
            self._replaced[holder] = SUMMARY + summary
            events.append(self._chunk(holder, "summary"))
        return events

    def finish(self, model: Json, usage: Usage | None, error: BaseException | None) -> list[Json]:
        self._expects_reply = error is None
        call = {"type": "llm_call", "call_id": uuid.uuid4().hex, **model}
        if usage and usage.input_tokens:
            self._least_sequence += 1
            return [call | asdict(usage)]
        # The daemon knows providers' words for an overflow. A cancellation isn't a failed call.
        if isinstance(error, Exception):
            return [call | {"error": f"{type(error).__name__}: {error}"[:2000]}]
        return []

    def replacements(self) -> dict[int, str]:
        return {place: self._replaced[id] for place, id in enumerate(self._parts) if id in self._replaced}

    def release(self) -> None:
        """Between calls, only ids and summaries are kept."""
        self._parts = {}

    def _removable(self, advice: Json, report: Json) -> dict[str, str]:
        resets = advice["action"] == "immediate_context_reset"
        named = set(self._parts if resets else advice.get("evict") or ())
        turns = [(id, part) for id, part in self._parts.items() if not part.is_fixed]
        named -= {id for id, _ in itertools.takewhile(lambda it: it[1].kind == "user", turns)}
        named -= set([id for id, part in turns if part.kind == "user"][-1:])
        chosen = {id for id, _ in turns if id in named and len(self._shown(id).text) > len(EVICTED)}
        # The model would only ask again for a result that it hasn't read, so one goes only if it must.
        unread = sorted(chosen.intersection(self._unread()), key=lambda id: self._shown(id).tokens)
        chosen.difference_update(unread)
        limit = report["model"].get("limit_tokens") or report["model"]["context_window"]
        size = report["context"]["projected_tokens"] - sum(self._shown(id).tokens for id in chosen)
        while unread and size > SAFE_SHARE * limit:
            chosen.add(largest := unread.pop())
            size -= self._shown(largest).tokens
        return {id: self._shown(id).text for id, _ in turns if id in chosen and self._is_present(id)}

    def _unread(self) -> list[str]:
        """What has come since the model's last turn."""
        return list(itertools.takewhile(lambda id: self._parts[id].kind != "reply", reversed(self._parts)))

    def _shown(self, id: str) -> Part:
        part = self._parts[id]
        return replace(part, text=self._replaced[id]) if id in self._replaced else part

    def _is_present(self, id: str) -> bool:
        return self._shown(id).text not in ("", EVICTED, TOO_LARGE)

    def _chunk(self, id: str, kind: str) -> Json:
        kind = "summary" if id in self._replaced else kind
        return {"type": "chunk", "chunk_id": id, "kind": kind, **_content(self._shown(id), "text", "tokens")}


def _content(part: Part, text: str, tokens: str) -> Json:
    return {text: part.text} if len(part.text) <= TEXT_CHARS else {tokens: part.tokens}


def _tool_call(id: str, part: Part) -> Json:
    arguments = as_text(part.arguments)[:TEXT_CHARS]
    try:
        # NaN and the infinities aren't JSON.
        arguments = json.loads(arguments, parse_constant=str)
    except ValueError:
        log.debug("the arguments of %s aren't JSON, so they go as text", part.tool)
    call = {"type": "tool_call", "call_id": id, "tool": part.tool or "unknown", "error": part.error}
    return call | {"arguments": arguments} | _content(part, "result", "result_tokens")


def _result(advice: Json, result: str) -> Json:
    return {"type": "recommendation_result", "recommendation_id": advice["id"], "result": result}
