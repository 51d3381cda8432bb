"""Find where a search for the learning rate ends, in a program that goes on with the same optimizer."""

from __future__ import annotations

import math

import numpy as np

from otel_ml.diagnosis.names import LEARNING_RATE
from otel_ml.diagnosis.snapshot import Floats
from otel_ml.store.table import StepBlock

SWEEP = 1000  # A search raises the rate at least so many times.


class Sweeps:
    """A search ends at its top, with a drop. After a warm-up, the rate stays or comes down gently."""

    def __init__(self) -> None:
        self._latest: Floats = np.full(2, math.inf)
        self._start = math.inf  # Of the rise that goes on to the latest rate.

    def ends(self, block: StepBlock) -> list[int]:
        """The first step after each search."""
        if LEARNING_RATE not in block.scalars:
            return []
        steps, rates = block.scalars[LEARNING_RATE]
        rates = np.concatenate((self._latest, rates))
        self._latest = rates[-2:]
        if not len(falls := np.flatnonzero(rates[2:] < rates[1:-1]) + 2):
            return []
        tops, starts = rates[falls - 1], np.concatenate(([self._start], rates[falls[:-1]]))
        self._start = float(rates[falls[-1]])
        swept = (tops > rates[falls - 2]) & (tops >= SWEEP * starts) & (starts > 0)
        ends: list[int] = steps[falls[swept & (rates[falls] < tops / 2)] - 2].tolist()
        return ends
