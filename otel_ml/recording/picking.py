"""Pick the steps of a batch that are traced, and those whose scalars become points."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from otel_ml.recording.budget import Allowance, Budget, Pace
from otel_ml.recording.lane import Lane
from otel_ml.store.table import FAILED, StepBlock
from otel_ml.telemetry.step import LOSS

Mask = npt.NDArray[np.bool_]

FIRST_STEPS = 20
_SLOW_FACTOR, _SLOW_MARGIN = 3, 1_000_000  # Three times the usual, and by at least a millisecond.
_REMEMBERED = 101


class Picker:
    """For one mode."""

    def __init__(self, budget: Budget, trace_interval: int | None, lane: Lane) -> None:
        self._lane = lane
        self._budget, self._trace_interval = budget, trace_interval
        self._recent = np.empty(0, np.int64)
        self._usual = 0.0
        self.step_time = 0.0  # What the budget's shares are shares of.

    @property
    def usual_seconds(self) -> float | None:
        return self._usual / 1e9 or None

    def observe(self, block: StepBlock) -> None:
        if len(block.steps):
            self._recent = np.concatenate((self._recent, block.durations[-_REMEMBERED:]))[-_REMEMBERED:]
            self._usual = float(np.sort(self._recent)[(len(self._recent) - 1) // 2])
            self.step_time = self._usual * self._budget.own_share()

    def traced(self, block: StepBlock) -> Mask:
        budget = self._budget
        picked: Mask
        if self._trace_interval is not None:
            picked = block.steps % self._trace_interval == 0
        else:
            picked = self._paced(block, budget.traces)
            slow = block.durations > max(_SLOW_FACTOR * self._usual, self._usual + _SLOW_MARGIN)
            _add_some(picked, slow, budget.slow_steps)
        _add_some(picked, (block.flags & FAILED > 0) | _non_finite(block), budget.failed_steps)
        return picked

    def ahead(self, number: int) -> bool:
        """Whether a step that has yet to run is sure to be traced."""
        if self._trace_interval is not None:
            return number % self._trace_interval == 0
        pace = self._budget.traces
        early = number - self._lane.first < max(FIRST_STEPS, pace.free)
        return early or number % pace.interval(self.step_time) == 0

    def measured(self, block: StepBlock, traced: Mask) -> Mask:
        picked: Mask = traced | self._paced(block, self._budget.points)
        picked[-1:] = True
        return picked

    def _paced(self, block: StepBlock, pace: Pace) -> Mask:
        picked: Mask = (block.steps < self._lane.first + FIRST_STEPS) | (
            block.steps % pace.interval(self.step_time) == 0
        )
        picked[: pace.free] = True
        return picked


def telling_steps(block: StepBlock) -> set[int]:
    """Each scalar's latest step, so that one that is saved rarely is not missed, and its first bad one."""
    return {
        int(n)
        for steps, values in block.scalars.values()
        for n in (steps[-1], *steps[~np.isfinite(values)][:1])
    }


def _non_finite(block: StepBlock) -> Mask:
    steps, values = block.scalars.get(LOSS, (block.steps[:0], np.empty(0)))
    bad = steps[~np.isfinite(values)]
    return np.isin(block.steps, bad) if len(bad) else np.zeros(len(block.steps), bool)


def _add_some(picked: Mask, wanted: Mask, allowance: Allowance) -> None:
    rows = np.flatnonzero(wanted & ~picked)
    picked[rows[: allowance.take(len(rows))]] = True
