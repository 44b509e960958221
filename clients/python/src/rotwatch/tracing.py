"""Marks what OpenTelemetry records of a call that the client reports, so that the daemon counts it once.

A span processor would reach only the global provider, and many instrumentations are given one of their own.
So the SDK's classes are wrapped, and only if the program has imported them.
"""

import functools
import sys
from typing import Any

ATTRIBUTE = "rotwatch.reported_as"


class Marker:
    """Marks each span that ends in this context, and each log record, until it is closed."""

    def __init__(self, agent_id: str) -> None:
        self._mark = {ATTRIBUTE: agent_id}
        if traces := sys.modules.get("opentelemetry.sdk.trace"):
            _wrap_end(traces.Span)
        if logs := sys.modules.get("opentelemetry.sdk._logs"):
            _wrap_emit(logs.Logger)
        # Frameworks carry this context to the task that reads a stream, which they do for no other.
        if context := sys.modules.get("opentelemetry.context"):
            context.attach(context.set_value(ATTRIBUTE, self._mark))

    def close(self) -> None:
        # Some frameworks open the call's span before they reach the client, and end it afterwards.
        if (api := sys.modules.get("opentelemetry.trace")) and api.get_current_span().is_recording():
            api.get_current_span().set_attributes(self._mark)
        # It is emptied and not detached, since a call may end in another task than it began in.
        self._mark.clear()


def _mark() -> dict[str, str]:
    return sys.modules["opentelemetry.context"].get_value(ATTRIBUTE) or {}


@functools.cache
def _wrap_end(span_class: Any) -> None:
    end = span_class.end

    # At the end, since a span with too many attributes drops its oldest.
    @functools.wraps(end)
    def marked_end(span: Any, *arguments: Any, **named: Any) -> Any:
        if (mark := _mark()) and span.is_recording():
            span.set_attributes(mark)
        return end(span, *arguments, **named)

    span_class.end = marked_end


@functools.cache
def _wrap_emit(logger_class: Any) -> None:
    emit = logger_class.emit

    @functools.wraps(emit)
    def marked_emit(logger: Any, record: Any = None, **named: Any) -> Any:
        if (mark := _mark()) and record is None:
            named["attributes"] = {**(named.get("attributes") or {}), **mark}
        elif mark and hasattr(record, "attributes"):
            record.attributes = {**(record.attributes or {}), **mark}
        return emit(logger, record, **named)

    logger_class.emit = marked_emit
