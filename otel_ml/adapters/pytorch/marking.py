"""Markers in a running profiler: for the phases that we see, and the steps of a loop that nobody marked."""

from __future__ import annotations

from typing import Any

from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.context import Context
from otel_ml.adapters.pytorch.wrapping import End
from otel_ml.recording.loop import Loop
from otel_ml.recording.profiling import Marker
from otel_ml.telemetry.stamps import DATA, FORWARD, OPTIMIZER, PHASE_NAMES
from otel_ml.telemetry.step import TRAIN


class Marking:
    """A marker cannot be taken back or renamed, so a step's opens only once its mode is plain to see."""

    def __init__(self, context: Context) -> None:
        self._context, self.profiling = context, context.run.profiling

    def around(self, call: tuple[int, tuple[Any, ...]], end: End) -> End:
        """`call` is a phase that has just been announced, and its arguments."""
        code, args = call
        if code == FORWARD and self._context.roots.get(args[0]) is None:
            return end  # A layer, whose activations are wanted.
        loop = self._context.loop()
        unmarked = loop is not None and self._context.run.current() is None
        if loop is not None and unmarked:
            self._turn_to(loop, self._step_under_way(loop, code, args))
        if not private.profiler_is_running():
            return end
        close = self.profiling.profilers["torch"].mark_phase(PHASE_NAMES[code])

        def marked_end(result: Any, error: BaseException | None) -> None:
            close(True)
            end(result, error)
            if loop is not None and unmarked and _is_over(loop, code):
                self._turn_to(loop, None)

        return marked_end

    def _step_under_way(self, loop: Loop, code: int, args: tuple[Any, ...]) -> tuple[str, int] | None:
        work, lane = loop.latest, loop.recorder.lane
        if code == DATA and not loop.pending:
            source = loop.waits_on
            if source is None or not source.trains or not private.has_more(args[0]) or lane(TRAIN).by_hand:
                return None
            return TRAIN, lane(TRAIN).upcoming + (loop.done is not None)
        if code == FORWARD and work is not None and not lane(mode := loop.likely_mode(work)).by_hand:
            return mode, lane(mode).upcoming + loop.steps_before(work, mode)
        return None if loop.marker is None else (loop.marker.mode, loop.marker.number)

    def _turn_to(self, loop: Loop, step: tuple[str, int] | None) -> None:
        marker = loop.marker
        if marker is not None and (marker.mode, marker.number) != step:
            loop.marker = None
            self.profiling.step_ends(marker, counts=not loop.pending)
        if step is not None and loop.marker is None:
            self.profiling.follow(*step, "torch")
            if private.profiler_is_running():
                loop.marker = Marker([self.profiling.profilers["torch"]], *step, shown=True)


def _is_over(loop: Loop, code: int) -> bool:
    """With no loader, nothing but the update or the model's return tells."""
    work = loop.latest
    if work is None or work.fed or loop.updating:
        return False
    return not loop.habits.may_take_turns if code == OPTIMIZER else code == FORWARD and not work.graph
