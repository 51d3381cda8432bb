"""Remember a series of any length in bounded memory, whatever pieces it arrives in."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from otel_ml.diagnosis.snapshot import Floats
from otel_ml.store.table import Ints


class Sample:
    """Every `stride`th point. The stride triples as it fills: doubling would lock on to a loop's rhythm."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.stride, self.seen = 1, 0
        self.steps: Ints = np.empty(0, np.int64)
        self.values: Floats = np.empty(0)
        self.head: Floats = np.empty(0)  # The first few, unthinned.

    def add(self, steps: Ints, values: Floats) -> None:
        if self.seen < 32:
            self.head = np.concatenate((self.head, values[: 32 - self.seen]))
        kept = slice(-self.seen % self.stride, None, self.stride)
        self.seen += len(steps)
        self.steps = np.concatenate((self.steps, steps[kept]))
        self.values = np.concatenate((self.values, values[kept]))
        while len(self.steps) > self._capacity:
            self.steps, self.values, self.stride = self.steps[::3], self.values[::3], self.stride * 3

    def zeros_like(self) -> Sample:
        """For a series that begins late, and is to be thinned along with this."""
        other = copy.copy(self)
        other.values = np.zeros(len(self.steps))
        return other


class Streak(NamedTuple):
    first: int
    last: int
    looks: int


class Streaks:
    """For each name, the summarised steps in a row at which something held, up to the latest."""

    def __init__(self) -> None:
        self._streaks: dict[str, Streak] = {}

    def __getitem__(self, name: str) -> Streak:
        return self._streaks[name]

    def update(self, step: int, names: Iterable[str]) -> None:
        new = Streak(step, step, 0)
        before = {name: self._streaks.get(name, new) for name in names}
        self._streaks = {name: Streak(each.first, step, each.looks + 1) for name, each in before.items()}

    def lasting(self, steps: float, final: bool) -> list[str]:
        """A run that has ended can show no more, so two looks then do."""
        return [
            name
            for name, (first, last, looks) in self._streaks.items()
            if (looks >= 2 and final) or (looks >= 3 and last - first >= steps)
        ]


def median(values: Floats | Sequence[float]) -> float:
    """NaN if there are none. NumPy's own takes ten times as long on a few values."""
    ordered = np.sort(values)
    size = len(ordered)
    return float(ordered[(size - 1) // 2] / 2 + ordered[size // 2] / 2) if size else math.nan
