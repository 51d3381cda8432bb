"""The span that is current while a step or component runs, so that the application's spans nest under it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from opentelemetry import context, trace

from otel_ml._faults import contain


def _passed_on(name: str) -> Any:
    def method(self: Passage, *arguments: Any, **options: Any) -> Any:
        return getattr(self.target(), name)(*arguments, **options)

    return method


class Passage(trace.Span):
    """Leads to the span that `find` gives, which is thus begun only if somebody asks for it."""

    outer: trace.Span = trace.INVALID_SPAN  # Where it leads while `find` gives none.

    def __init__(self, find: Callable[[], trace.Span | None]) -> None:
        self.find = find
        self._finding: set[int] = set()  # Threads

    def target(self) -> trace.Span:
        if (thread := threading.get_ident()) in self._finding:  # A span processor asks, as the span is begun.
            return self.outer
        self._finding.add(thread)
        try:
            return self.find() or self.outer
        except Exception as error:
            contain(error, "beginning a span")
            return self.outer
        finally:
            self._finding.discard(thread)

    def end(self, end_time: int | None = None) -> None:
        self.outer.end(end_time)  # Whoever ends the current span means their own.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.target(), name)

    get_span_context = _passed_on("get_span_context")
    is_recording = _passed_on("is_recording")
    set_attribute = _passed_on("set_attribute")
    set_attributes = _passed_on("set_attributes")
    add_event = _passed_on("add_event")
    add_link = _passed_on("add_link")
    update_name = _passed_on("update_name")
    set_status = _passed_on("set_status")
    record_exception = _passed_on("record_exception")


class Doorway(Passage):
    """A step's passage, which makes itself current, and otherwise leads to the span that was before.

    Since nothing marks the end of a loop that we only watch, a doorway that is left standing does no harm.
    """

    def __init__(self, find: Callable[[], trace.Span | None]) -> None:
        super().__init__(find)
        self.outer = trace.get_current_span()
        self._before = context.get_current()
        self._during = trace.set_span_in_context(self, self._before)
        context.attach(self._during)

    def leave(self) -> None:
        """Not by a token: the application's blocks may have begun or ended in between."""
        if context.get_current() is self._during:
            context.attach(self._before)


def calling_span() -> trace.SpanContext | None:
    """The application's span that is current."""
    span = trace.get_current_span()
    while isinstance(span, Passage):
        span = span.outer
    found = span.get_span_context()
    return found if found.is_valid else None
