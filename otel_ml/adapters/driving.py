"""For a framework that runs the loop itself, and says where each step begins and ends."""

from __future__ import annotations

from otel_ml.recording.run import MarkedStep, Run
from otel_ml.recording.streaks import Read, Streak
from otel_ml.telemetry.step import EVAL, PREDICT, TRAIN

_MODES = (TRAIN, EVAL, PREDICT)
_REST = 100  # Steps before the next try, after a streak that never got going.


class Driver:
    """One run of such a loop, such as one `fit`. Until `close`, no other adapter counts steps.

    Another adapter still reports phases, the loss and tensors inside these steps, unless `exclusive`.
    `profiler` names the framework whose profiler OTEL_ML_PROFILE_STEPS runs, and with `marks` false,
    the steps get no marker in it.
    """

    def __init__(
        self, run: Run, *, exclusive: bool = False, profiler: str | None = None, marks: bool = True
    ) -> None:
        self._run, self._exclusive, self._profiler, self._marks = run, exclusive, profiler, marks
        self.step: MarkedStep | None = None  # The open one. It may be the user's, or an outer framework's.
        self._own = False
        self._last: MarkedStep | None = None
        self._closed = False
        self._resting = 0
        run.settle_loop()
        for mode in _MODES:
            run.recorder.lane(mode).claim()

    def resume_at(self, mode: str, number: int) -> None:
        """Number the next step as the framework does, unless that number has been used."""
        self._run.recorder.skip_to(mode, number)

    def begin(self, mode: str) -> MarkedStep | None:
        """It starts where the last one ended, so that no time goes missing. None once the run has ended."""
        self.end()
        if self._closed or self._run.closed:
            return None
        last, newest = self._last, self._run.recorder.last
        step = self._run.begin(mode, driven=True)
        self._own = step is not None
        if step is None:
            self.step = self._run.current()
            return self.step
        step.exclusive = self._exclusive
        if last is not None and last is newest and last.mode == mode:
            step.start = last.end
        self.step = self._last = step
        if self._run.profiling.alert():
            self._run.profiling.step_begins(step, self._profiler, marks=self._marks)
        return step

    def streak(self, read: Read, width: int) -> Streak | None:
        """One that begins with the open step, if that is ordinary. It lasts until `end`."""
        if self._resting:
            self._resting -= 1
        elif self._own and self.step is not None and Streak.suits(self.step):
            return Streak(self.step, read, width)
        return None

    def end(self, error: BaseException | None = None, *, counts: bool = True) -> None:
        """With `counts` false it turned out to be no step, and its number is given to the next."""
        step, self.step = self.step, None
        if step is not None and self._own:
            if step.streak is not None and step.streak.first == step.number and step.has_values:
                self._resting = _REST
            if not counts:
                self._run.recorder.lane(step.mode).give_back(step.number)
            self._run.end(step, None if error is None else type(error), counts)

    def pause(self) -> None:
        """What comes before the next step, such as the end of an epoch, is no part of it."""
        self._last = None

    def close(self, error: BaseException | None = None) -> None:
        if not self._closed:
            try:
                self.end(error)
                self._run.settle_loop()
            finally:
                self._closed = True
                for mode in _MODES:
                    self._run.recorder.lane(mode).release()
