"""Memory that keeps growing with the steps."""

from __future__ import annotations

from collections import deque

import numpy as np

from otel_ml._text import duration
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import TRAIN
from otel_ml.diagnosis.phrases import between, size
from otel_ml.diagnosis.sampling import Sample
from otel_ml.diagnosis.snapshot import Floats
from otel_ml.store.notes import MEMORY, Note
from otel_ml.store.table import Ints, StepBlock

_RESIDENT = "resident"
_PARTS = 3  # After the first, in which programs set themselves up.
_LEAST_STEPS = 20
_PATIENCE_SECONDS = 60.0  # While the run goes on: a cache grows too, until its first epoch is over.


class MemoryGrowth(BuiltIn):
    """What allocators keep comes in steps and levels off. A leak goes on at its rate, to the very end."""

    id = "memory_growth"
    needs = "five readings of memory, over 20 steps or more"

    megabytes = 100.0
    share = 0.1

    def __init__(self) -> None:
        self._used: dict[str, Sample] = {}
        self._first: Note | None = None
        self._last: Note | None = None
        self._steps: dict[str, int] = {}
        self._unplaced: deque[Note] = deque(maxlen=128)
        self._placed_at, self._ended = -1, 0

    def on_steps(self, block: StepBlock) -> None:
        if block.mode is ModeKeys.TRAIN and len(block.steps):
            self._ended = int(block.starts[-1] + block.durations[-1])

    def on_note(self, note: Note) -> None:
        if note.kind != MEMORY or note.step is None:
            return
        self._unplaced.append(note)
        if self._steps.get(note.mode or TRAIN) != note.step:
            self._place(note.mode or TRAIN, note.step, note.time)
            self._first, self._last = self._first or note, note
            if (note.time - self._first.time) / 1e9 >= _PATIENCE_SECONDS:
                self._judge(self._first, note)

    def review(self, final: bool) -> None:
        if final and self._first is not None and self._last is not None:
            if self.context.step > self._steps.get(TRAIN, self.context.step):
                self._place(TRAIN, self.context.step, self._ended)
            self._judge(self._first, self._last)

    def _place(self, mode: str, step: int, time: int) -> None:
        """A reading's step may be a whole batch behind, so those that repeat one are spread by their time."""
        before, since = sum(self._steps.values()), self._last.time if self._last else time
        self._steps[mode] = step
        gone = sum(self._steps.values()) - before
        for note in self._unplaced:
            at = before + round(gone * ((note.time - since) / (time - since) if time > since else 1))
            if note.time <= time and (at != self._placed_at or note is self._unplaced[-1]):
                self._placed_at = at
                self._add(at, note)
        self._unplaced.clear()

    def _add(self, steps: int, note: Note) -> None:
        used = {name: each.get("allocated") for name, each in note.data.get("accelerators", {}).items()}
        for name, count in {**used, _RESIDENT: note.data.get(_RESIDENT)}.items():
            if count is not None:
                sample = self._used.get(name) or self._used.setdefault(name, Sample(512))
                sample.add(np.array([steps]), np.array([count], float))

    def _judge(self, first: Note, last: Note) -> None:
        self.withdraw()
        for name, sample in self._used.items():
            steps, used = sample.steps, sample.values
            if len(steps) < _PARTS + 2 or steps[-1] - steps[0] < _LEAST_STEPS:
                continue
            self.has_data = True
            if name == _RESIDENT and self._may_be_a_replay_buffer(used[-1], last):
                continue
            # A program that has run its last step lets go of what it kept.
            top = int(used.argmax())
            if 12 * (steps[-1] - steps[top]) <= steps[-1] - steps[0] or top == len(used) - 2:
                steps, used = steps[: top + 1], used[: top + 1]
            floor = np.minimum.accumulate(used[::-1])[::-1]  # What was never given back.
            onset = max(int(floor.searchsorted(floor[0] + (floor[-1] - floor[0]) / 20, "right")) - 1, 0)
            late = len(steps) - onset >= 2 * _PARTS and 4 * (steps[-1] - steps[onset]) >= steps[-1] - steps[0]
            for begin in (0, onset) if late else (0,):
                if rate := self._rate(steps[begin:], floor[begin:]):
                    self._say(name, first, last, steps[begin:] - steps[0], floor[begin:], rate)
                    return

    def _may_be_a_replay_buffer(self, used: float, last: Note) -> bool:
        """It grows by design until it is full, so it matters only once memory gets short."""
        return self.context.experience.is_gathered and used < (last.data.get("limit") or 0) / 2

    def _rate(self, steps: Ints, floor: Floats) -> float:
        """The bytes that leak in a step, or 0."""
        rises = np.diff(np.interp(np.linspace(steps[0], steps[-1], _PARTS + 2)[1:], steps, floor))
        steady = rises.min() > 0 and min(rises.min() * 2, rises[-1] * 1.5) >= rises.mean()
        leak = rises.sum() * (_PARTS + 1) / _PARTS
        large = min(floor[-1] - floor[0], leak) >= max(self.megabytes * 1e6, self.share * floor[0])
        return float(leak / (steps[-1] - steps[0])) if steady and large else 0.0

    def _say(self, name: str, first: Note, last: Note, steps: Ints, floor: Floats, rate: float) -> None:
        """`steps` are those of all modes, since the first reading."""
        mode, low, high = TRAIN if TRAIN in self._steps else last.mode or TRAIN, floor[0], floor[-1]
        start = (first.step or 0) if first.mode == mode else 0
        start += round((self._steps[mode] - start) * steps[0] / steps[-1])
        what = "Resident memory" if name == _RESIDENT else f"Memory on {name}"
        evidence = (
            f"{what} grew from {size(low)} to {size(high)} {between(start, self._steps[mode])}, "
            f"by {size(rate)} a step, and is not levelling off."
        )
        if name == _RESIDENT and (limit := last.data.get("limit") or 0) > high:
            left = (limit - high) / (rate * steps[-1]) * (last.time - first.time) / 1e9
            evidence += f" At that rate it reaches the limit of {size(limit)} in {duration(left)}."
        advice = (
            "Look for tensors that are kept from step to step, such as losses or outputs in a list. "
            "Keep loss.item(), or a detached copy."
        )
        numbers = {"bytes_per_step": rate, "first": float(low), "last": float(high)}
        self.conclude(start, name, evidence, advice, numbers, mode=mode)
