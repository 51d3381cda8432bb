"""Training that waits for its data."""

from __future__ import annotations

from collections import deque

from otel_ml._text import duration, percent
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.context import Stretch
from otel_ml.diagnosis.names import DATA
from otel_ml.diagnosis.phrases import between
from otel_ml.diagnosis.sampling import median


class InputBound(BuiltIn):
    """One long wait is not this, so most stretches of the run have to show it, or all of the latest."""

    id = "input_bound"
    needs = "11 train steps that are fed by a data loader, or by `otel_ml.steps`"
    restarts = True

    share = 0.3
    step_seconds = 0.005
    seconds = 0.5

    def __init__(self) -> None:
        self._stretches: deque[Stretch] = deque(maxlen=256)

    def review(self, final: bool) -> None:
        self._stretches.extend(each for each in self.context.stretches if DATA in each.means)
        if not self._stretches:
            return
        self.has_data = True
        self.withdraw()
        stretches = list(self._stretches)
        bound = [self._is_bound(each) for each in stretches]
        if True not in bound:
            return
        first = bound.index(True)
        if sum(bound[first:]) < 0.6 * len(bound[first:]):
            first = len(bound) - bound[::-1].index(False)
        if not (stretches := stretches[first:]):
            return
        start, waits = stretches[0].first, median([each.means[DATA] for each in stretches[1:]])
        if first and waits > stretches[0].means[DATA] / 0.9:  # It began within that stretch.
            start = stretches[0].start_of_last(stretches[0].means[DATA] / waits)
        steps = sum(each.steps for each in stretches)
        waited = sum(each.means[DATA] * each.steps for each in stretches)
        total = sum(each.total * each.steps for each in stretches)
        usual = median([each.means[DATA] for each in stretches])
        if (len(stretches) < 2 and (first or not final)) or min(waited, usual * steps) < self.seconds:
            return
        if waited < self.share * total:
            return
        evidence = (
            f"Waiting for data took {percent(waited / total)} of the time "
            f"{between(start, stretches[-1].last)}: {duration(waited / steps)} of each step's "
            f"{duration(total / steps)}, and {duration(waited)} in all."
        )
        advice = "Load in more worker processes, prefetch, or do the costly decoding once and cache it."
        numbers = {"share": waited / total, "step_seconds": waited / steps, "seconds": waited}
        self.conclude(start, DATA, evidence, advice, numbers)

    def _is_bound(self, stretch: Stretch) -> bool:
        return stretch.means[DATA] >= max(self.step_seconds, self.share * stretch.total)
