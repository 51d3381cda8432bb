"""Which calls get spans.

Inside an application's span, its sampling decides. Elsewhere a pipeline's first calls are traced as they
run, and then as many as a rate allows. One that turns out slow or fails is traced afterwards, from its times.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import NonRecordingSpan

from otel_ml.recording.budget import Allowance
from otel_ml.recording.components import calls
from otel_ml.recording.components.calls import Call, current
from otel_ml.recording.picking import FIRST_STEPS
from otel_ml.telemetry import names, private
from otel_ml.telemetry.aggregation import Example
from otel_ml.telemetry.doorway import Doorway, Passage
from otel_ml.telemetry.sending import variables
from otel_ml.telemetry.stamps import now

if TYPE_CHECKING:
    from otel_ml.recording.components.ledger import Series
    from otel_ml.recording.recorder import Recorder
    from otel_ml.store.components import ComponentStats

SPANS_PER_SECOND = 20  # For all pipelines together. A span takes about 100 µs, so this is 0.2% of a core.
BURST = 100
MAX_SPANS = 1000  # Of ours under one span. No viewer opens a trace of millions.

_SPAN_TIME = 10**9 // SPANS_PER_SECOND
_MOST_SKIPPED = 1023
_MAX_TRACES = 4096
_SLOW_FACTOR, _SLOW_MARGIN = 3, 0.001  # As for steps.
_SPAN_KEY = next(iter(trace.set_span_in_context(trace.INVALID_SPAN, Context())))
_SAMPLED = trace.TraceFlags.SAMPLED


class _Pace:
    """One pipeline's."""

    def __init__(self) -> None:
        self.traced = 0
        self.skipped = 0
        self.paid_until = 0  # Each span moves it on, and a call is traced if it is not ahead of the clock.


class Tracing:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        pipeline = recorder.pipeline
        self._destinations, self._epoch = pipeline.destinations, pipeline.destinations.epoch
        self._interval = recorder.options.settings.trace_interval
        self._exemplars = variables.text("OTEL_METRICS_EXEMPLAR_FILTER").lower() != "always_off"
        self._failed, self._slow = Allowance(burst=20, per_second=0.1), Allowance(burst=10, per_second=0.1)
        self._paces: dict[Series, _Pace] = {}
        self._looks_left = 5 * FIRST_STEPS
        self._busy = 1  # The pipelines that share the rate.
        self._spans_under: dict[tuple[int, int], int] = {}  # By the ids of the span that they are under.
        self.ended: list[ReadableSpan] = []
        self._passage = Passage(self._find)

    @property
    def shared(self) -> bool:
        """Our spans go to the application's provider, so its own can nest under them."""
        return self._destinations.shares_traces

    def enter(self, call: Call) -> None:
        series, outer, context = call.series, call.outer, calls.get_context()
        call.context, call.before, call.silent, call.start = context, None, False, now()
        if self._looks_left > 0:  # Later, the recorder's timer looks.
            self._looks_left -= 1
            self._look_for_providers()
        around = trace.get_current_span(context)
        if outer is not None and around is trace.get_current_span(outer.context):
            call.anchor = outer.anchor
            wanted = outer.kept
        elif around is not self._passage and (caller := around.get_span_context()).is_valid:
            call.parent, call.anchor = context, (caller.trace_id, caller.span_id)
            wanted = caller.trace_flags.sampled
            call.silent = not wanted
        else:
            call.parent = trace.set_span_in_context(trace.INVALID_SPAN, context)
            wanted = outer is None and series.skip < 0 and self._picks(series)
        if wanted and self.has_room(call):
            call.kept = self.span_of(call).is_recording()
            self._lead_to(call, self.span_of(call))
            return
        if call.anchor is not None:
            call.silent = True
            if outer is not None and outer.anchor == call.anchor:
                outer.kept, outer.silent = False, True  # It is full, and need not be asked again.
        elif outer is None:
            self._lead_to(call, self._passage)
        if outer is None:
            # A step's doorway leads to another span at each step.
            outside = None if isinstance(around, Doorway) else context
            series.surroundings = outside, call.before, call.context, call.silent

    def leave(self, call: Call) -> Example | None:
        """End its span, if it has or deserves one, and return that as an exemplar."""
        if call.outer is None and call.span is None and not call.silent and self._deserves_span(call):
            self.span_of(call)
        elif call.error is not None and call.span is None:
            pipeline = _outermost(call)
            pipeline.troubled = pipeline.notable = True
        if (span := call.span) is None:
            return None
        if call.outer is None and not call.kept and span.is_recording():
            unseen = [each for each in call.trail[:] if each.span is None and not _is_silent(each)]
            for each in unseen[::-1]:
                self.span_of(each)
            for each in unseen:
                self._end(each)
        self._end(call)
        found = span.get_span_context()
        wanted = found.trace_flags.sampled and self._exemplars
        return Example(found, call.end + self._epoch) if wanted else None

    def span_of(self, call: Call) -> trace.Span:
        """It is begun now, with those around it, if that has not happened."""
        if call.span is None:
            if (parent := call.parent) is None:
                above = trace.INVALID_SPAN if call.outer is None else self.span_of(call.outer)
                parent = trace.set_span_in_context(above, call.context)
            series = call.series
            attributes = {
                **self._destinations.common,
                names.COMPONENT_NAME: series.name,
                names.PIPELINE_NAME: series.pipeline,
                names.MODE: series.mode,
            }
            with private.quiet():
                span = self._destinations.tracer.start_span(
                    series.name, parent, attributes=attributes, start_time=call.start + self._epoch
                )
            call.span, call.notable = span, True
            if call.anchor is None:
                found = span.get_span_context()
                call.anchor = found.trace_id, found.span_id
            if (pace := self._paces.get(_outermost(call).series)) is not None:
                pace.paid_until += self._busy * (_SPAN_TIME if span.is_recording() else _SPAN_TIME // 5)
        return call.span

    def has_room(self, call: Call) -> bool:
        """For one more span in its part of the trace, which is then counted."""
        if call.anchor is None:
            return True
        if len(self._spans_under) > _MAX_TRACES:
            self._spans_under.clear()
        spans = self._spans_under[call.anchor] = self._spans_under.get(call.anchor, 0) + 1
        return spans <= MAX_SPANS

    def hand_over(self, counted: Mapping[Series, ComponentStats]) -> None:
        """After a batch was counted. Pass the spans on, and learn from the totals what is slow."""
        ended = self.ended[:]
        del self.ended[: len(ended)]
        if ended:
            self._destinations.add_spans(ended)
        pipelines = {series: stats for series, stats in counted.items() if series in self._paces}
        self._busy = len(pipelines) or self._busy
        if self._interval is None:
            for series, stats in pipelines.items():
                slow = max(_SLOW_FACTOR * stats.p50, stats.p50 + _SLOW_MARGIN)
                if stats.count >= 5 * FIRST_STEPS:  # Before that, it may be a call that warmed up.
                    slow = max(slow, stats.p95)
                series.slow = min(int(slow * 1e9), sys.maxsize)
                series.skip = 0  # The calls may have become rare.

    def _picks(self, series: Series) -> bool:
        pace = self._paces.get(series) or self._paces.setdefault(series, _Pace())
        if self._interval is not None:
            series.skip = self._interval - 1
        elif pace.traced < FIRST_STEPS:
            series.skip, pace.paid_until = 0, 0
        elif pace.paid_until <= (at := now()):
            series.skip = pace.skipped = 0
            pace.paid_until = max(pace.paid_until, at - BURST * _SPAN_TIME)
        else:
            series.skip = pace.skipped = min(2 * pace.skipped + 1, _MOST_SKIPPED)
            return False
        pace.traced += 1
        if pace.traced == FIRST_STEPS:
            series.ledger.relieve(0)  # So that it is known from now on what is slow.
        return True

    def _deserves_span(self, call: Call) -> bool:
        if call.error is not None or call.troubled:
            return self._failed.take(1) > 0
        return call.end - call.start > call.series.slow and self._slow.take(1) > 0

    def _lead_to(self, call: Call, span: trace.Span) -> None:
        if self.shared:
            call.before, call.context = call.context, trace.set_span_in_context(span, call.context)
            calls.attach(call.context)

    def _find(self) -> trace.Span | None:
        """The application asks for the current span, inside a call that was not picked."""
        call = current()
        ours = call is not None and call.series.ledger.tracing is self  # A fork inherits the passage.
        return self.span_of(call) if call is not None and ours else None

    def _look_for_providers(self) -> None:
        if not self.shared and self._recorder.lock.acquire(blocking=False):
            try:
                self._recorder.look_for_providers()
            finally:
                self._recorder.lock.release()

    def _end(self, call: Call) -> None:
        span = self.span_of(call)
        if recording := span.is_recording():
            attributes: dict[str, Any] = {
                names.BATCH_SIZE: call.size,
                names.ERROR_TYPE: call.error,
                names.FIRST_ITEM: (call.first_item - call.start) / 1e9 if call.first_item else None,
            }
            span.set_attributes({key: value for key, value in attributes.items() if value is not None})
            if call.error is not None:
                span.set_status(trace.StatusCode.ERROR, call.error)  # Its message may hold an input.
        span.end(call.end + self._epoch)
        if recording and isinstance(span, ReadableSpan) and span.get_span_context().trace_flags.sampled:
            self.ended.append(span)


def is_sampled_out(context: Context) -> bool:
    """For the hot path, for which `get_current_span` is too slow. `enter` finds the rarer cases."""
    span = context.get(_SPAN_KEY)
    if type(span) is not NonRecordingSpan:
        return False
    found = span.get_span_context()
    return found.is_valid and not found.trace_flags & _SAMPLED


def _outermost(call: Call) -> Call:
    while call.outer is not None:
        call = call.outer
    return call


def _is_silent(call: Call | None) -> bool:
    while call is not None and not call.silent:
        call = call.outer
    return call is not None
