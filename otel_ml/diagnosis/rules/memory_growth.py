"""Memory that keeps growing with the steps."""

from __future__ import annotations

import numpy as np

from otel_ml._text import duration
from otel_ml.diagnosis.phrases import between, size
from otel_ml.diagnosis.rule import TRAIN, BuiltIn
from otel_ml.diagnosis.sampling import Sample
from otel_ml.store.notes import MEMORY, Note

_RESIDENT = "resident"
_PARTS = 3  # After the first, in which programs set themselves up.
_LEAST_STEPS = 20
_PATIENCE_SECONDS = 60.0  # While the run goes on: a cache grows too, until its first epoch is over.


class MemoryGrowth(BuiltIn):
    """What allocators keep comes in steps and levels off. A leak goes on at its rate, to the very end."""

    needs = "five readings of memory, which take about two seconds"

    megabytes = 100.0
    share = 0.1

    def __init__(self) -> None:
        self._used: dict[str, Sample] = {}
        self._first: Note | None = None
        self._last: Note | None = None
        self._steps: dict[str, int] = {}

    def on_note(self, note: Note) -> None:
        if note.kind != MEMORY or note.step is None or self._steps.get(note.mode or TRAIN) == note.step:
            return
        self._steps[note.mode or TRAIN] = note.step
        self._first, self._last = self._first or note, note
        used = {name: each.get("allocated") for name, each in note.data.get("accelerators", {}).items()}
        for name, count in {**used, _RESIDENT: note.data.get(_RESIDENT)}.items():
            if count is not None:
                sample = self._used.get(name) or self._used.setdefault(name, Sample(512))
                sample.add(np.array([sum(self._steps.values())]), np.array([count], float))
        if (note.time - self._first.time) / 1e9 >= _PATIENCE_SECONDS:
            self._judge(self._first, note)

    def review(self, final: bool) -> None:
        if final and self._first is not None and self._last is not None:
            self._judge(self._first, self._last)

    def _judge(self, first: Note, last: Note) -> None:
        self.withdraw()
        for name, sample in self._used.items():
            steps, used = sample.steps, sample.values
            if len(steps) < _PARTS + 2 or steps[-1] - steps[0] < _LEAST_STEPS:
                continue
            self.has_data = True
            floor = np.minimum.accumulate(used[::-1])[::-1]  # What was never given back.
            marks = np.interp(np.linspace(steps[0], steps[-1], _PARTS + 2)[1:], steps, floor)
            rises, growth = np.diff(marks), float(floor[-1] - floor[0])
            steady = rises.min() > 0 and min(rises.min() * 2, rises[-1] * 1.5) >= rises.mean()
            later = growth if not steady else min(growth, rises.sum() * (_PARTS + 1) / _PARTS)
            if steady and later >= max(self.megabytes * 1e6, self.share * floor[0]):
                rate = float(rises.sum() / (steps[-1] - steps[0]) * (_PARTS + 1) / _PARTS)
                self._say(name, first, last, float(floor[0]), float(floor[-1]), rate, later)
                return

    def _say(
        self, name: str, first: Note, last: Note, low: float, high: float, rate: float, leak: float
    ) -> None:
        mode = TRAIN if TRAIN in self._steps else last.mode or TRAIN
        start = (first.step or 0) if first.mode == mode else 0
        what = "Resident memory" if name == _RESIDENT else f"Memory on {name}"
        evidence = (
            f"{what} grew from {size(low)} to {size(high)} {between(start, self._steps[mode])}, "
            f"by {size(rate)} a step, and is not levelling off."
        )
        if name == _RESIDENT and (limit := last.data.get("limit") or 0) > high:
            left = (limit - high) / leak * (last.time - first.time) / 1e9
            evidence += f" At that rate it reaches the limit of {size(limit)} in {duration(left)}."
        advice = (
            "Look for tensors that are kept from step to step, such as losses or outputs in a list. "
            "Keep loss.item(), or a detached copy."
        )
        numbers = {"bytes_per_step": rate, "first": low, "last": high}
        self.conclude(start, name, evidence, advice, numbers, mode=mode)
