"""With the application's tracer provider, its spans nest under the steps that are picked in advance."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from opentelemetry import trace

from otel_ml.recording import active
from otel_ml.recording.components import calls
from otel_ml.telemetry.doorway import Doorway, calling_span
from otel_ml.telemetry.stamps import DATA
from otel_ml.telemetry.step import EVAL, TRAIN, Step

if TYPE_CHECKING:
    from otel_ml.recording.places import Places
    from otel_ml.recording.recorder import Recorder
    from otel_ml.recording.run import MarkedStep


class Nesting:
    calling_span = staticmethod(calling_span)

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def enter_step(self, step: MarkedStep, number: int) -> None:
        step.caller = calling_span()
        if step.live or self._recorder.pipeline.picks_ahead(step.mode, number):
            step.doorway = Doorway(partial(self._of_step, step, number))

    def enter_loop(self, loop: Places) -> None:
        """The loop is about to fetch a batch or call a model."""
        current = trace.get_current_span()
        if current is loop.doorway:
            return
        if self._recorder.components.in_use and (call := calls.current()) and call.series.mode != TRAIN:
            return  # The component is the better parent, while it is not known what its loop's steps are.
        holder = None if loop.waits_for == DATA else _holder(loop)
        if holder is None or not holder.live or not _in_one_trace(current, holder.live[0]):
            loop.doorway = Doorway(partial(self._of_loop, loop))

    def _of_step(self, step: MarkedStep, number: int) -> trace.Span | None:
        if not (step.live or step.end):
            self._go_live(step, step.start, step.mode, number, sure=True)
        return step.live[0] if step.live else None

    def _of_loop(self, loop: Places) -> trace.Span | None:
        work, fetching = loop.latest, loop.waits_for == DATA
        if not fetching and (work is None or not (work.fed or (work.learns and not work.updaters))):
            return None
        holder = _holder(loop)
        if holder is None:
            holder = loop.ahead = Step(loop.waits_since)
            holder.caller = calling_span()
        if not holder.live:
            source = loop.waits_on if fetching else getattr(holder, "source", None)
            trains = getattr(holder, "learns", False) or (source is not None and source.trains)
            mode = TRAIN if trains or not loop.habits.trained else EVAL
            if work is not None and holder is work:
                mode = loop.likely_mode(work) if work.models else mode
            lane = self._recorder.lane(mode)
            number = lane.upcoming + loop.steps_before(holder, mode)
            if self._recorder.pipeline.picks_ahead(mode, number):
                start = min(getattr(holder, "since", None) or holder.start, holder.start)
                self._go_live(holder, start if trains else holder.start, mode, number, sure=trains)
        return holder.live[0] if holder.live else None

    def _go_live(self, step: Step, start: int, mode: str, number: int, *, sure: bool) -> None:
        # A forked child inherits the doorway, and the run may have ended.
        ours = active.run is not None and active.run.recorder is self._recorder
        if ours and (mode == TRAIN or step.nests is not False):
            outline = Step(start)
            outline.nests = step.nests
            outline.mode, outline.number, outline.caller = mode, number, step.caller
            step.go_live(self._recorder.pipeline.destinations.begin_live(outline, sure=sure))


def _holder(loop: Places) -> Step | None:
    """What holds the live span: the first piece of the step under way. None for a batch that starts one."""
    if loop.pending:
        return loop.pending[0]
    if loop.waits_for == DATA and (loop.work is None or loop.work.worked):
        return loop.ahead
    return loop.latest


def _in_one_trace(one: trace.Span, other: trace.Span) -> bool:
    return one.get_span_context().trace_id == other.get_span_context().trace_id
