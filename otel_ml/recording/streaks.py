"""Ordinary steps in a row, in a loop that a framework runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from otel_ml._cost import measured
from otel_ml._faults import contain
from otel_ml.recording.signals import postponed
from otel_ml.telemetry.rows import Alike
from otel_ml.telemetry.stamps import now

if TYPE_CHECKING:
    from otel_ml.recording.run import MarkedStep

# Takes steps' numbers and a column for each of their values, and returns a column for each scalar.
Read = Callable[[Sequence[int], list[list[Any]]], Mapping[str, Sequence[float]]]

_MOST_KEPT = 8192  # Times and values.


class Streak:
    """One open step stands for each in turn, and leaves only its times and values behind, to be read later.

    Between a model's kernels our code runs with cold caches, and costs ten times what it does in a batch.
    """

    def __init__(self, step: MarkedStep, read: Read, width: int) -> None:
        """Each step has `width` values."""
        self.step, self._read, self.width = step, read, width
        self._recorder, self._profiling = step.run.recorder, step.run.profiling
        self._lane = self._recorder.lane(step.mode)
        self.values: Sequence[Any] | None = None  # The open step's, once the adapter has them.
        self.first = step.number
        self._codes: list[int] | None = None  # Of each step's stamps.
        # For each step: its number, its start, its end, its stamps and its values.
        self._kept: list[Any] = []
        self._lane.look_ahead()
        step.streak = self
        step.run.streaks.add(self)

    @staticmethod
    def suits(step: MarkedStep) -> bool:
        """Whether the step needs no more than a row, so far."""
        recorder = step.run.recorder
        special = step.due or step.has_values or step.end or step.outer or step.marker or step.loop
        return not (special or recorder.nesting) and step.number != recorder.lane(step.mode).first

    def turn(self) -> bool:
        """End the open step and begin the next. False, and nothing is done, unless both are ordinary."""
        step, lane, recorder, values = self.step, self._lane, self._recorder, self.values
        stamps = step.stamps
        if (
            values is None
            or step.has_values
            or step.end
            or not step.number + 1 == lane.upcoming < lane.quiet_until
            or step.loop
            or recorder.nesting
            or recorder.halt.due
            or self._profiling.alert()
            or (stamps[::2] != self._codes and not self._learn(stamps[::2]))
        ):
            return False
        end = now()
        row = (step.number, step.start, end, *stamps[1::2], *values)
        # No call comes between these two, and so no signal's handler.
        self._kept += row
        step.start, step.stamps, self.values = end, [], None
        if lane.number(step):  # The schedule has only just changed.
            step.run.look_before(step)
        if len(self._kept) > _MOST_KEPT:
            self.catch_up()
        return True

    def catch_up(self) -> None:
        """Finish the steps that have ended. From any thread."""
        if not self._kept or (codes := self._codes) is None:
            return
        with measured(), postponed(), self._recorder.lock:
            kept, length = self._kept[:], 3 + len(codes) + self.width
            del self._kept[: len(kept)]
            numbers, starts, ends, *rest = (kept[index::length] for index in range(length))
            phases = list(zip(codes[::2], rest[0 : len(codes) : 2], rest[1 : len(codes) : 2], strict=True))
            if numbers:
                steps = Alike(starts, ends, phases, self._scalars(numbers, rest[len(codes) :]))
                self._recorder.finish_alike(self.step.mode, steps, numbers)

    def end(self) -> None:
        """The open step is to end as any other does."""
        step, values, self.values = self.step, self.values, None
        self.catch_up()
        with self._recorder.lock:  # Another thread may be catching up.
            step.streak = None
            step.run.streaks.discard(self)
        if values is not None:
            for name, (value,) in self._scalars([step.number], [[each] for each in values]).items():
                step.observe(name, value)

    def _learn(self, codes: list[int]) -> bool:
        """The first step sets the pattern, if its phases follow one another."""
        paired = [each for code in codes if code >= 0 for each in (code, ~code)]
        if self._codes is not None or codes != paired:
            return False
        self._codes = codes
        return True

    def _scalars(self, numbers: Sequence[int], columns: list[list[Any]]) -> Mapping[str, Sequence[float]]:
        try:
            return self._read(numbers, columns)
        except Exception as error:
            contain(error, "reading steps' scalars")
            return {}
