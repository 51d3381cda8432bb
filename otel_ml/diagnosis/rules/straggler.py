"""A rank that holds the others up."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from otel_ml._text import duration, percent
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import BACKWARD, CHECKPOINT, DATA, OTHER, WAIT
from otel_ml.diagnosis.phrases import between
from otel_ml.diagnosis.sampling import Sample
from otel_ml.diagnosis.snapshot import Floats
from otel_ml.store.table import Ints, StepBlock

if TYPE_CHECKING:
    from otel_ml.store.run import Run

_WHOLE = ""  # No phase has this name.
_SETTLING_STEPS, _SHORTEST_PART, _MOST_PARTS, _MOST_PHASES = 2, 4, 12, 16
_NOISE = 0.4  # Of the time that other programs take, so much may fall on one rank by chance.
_ADVICE = {
    DATA: "Look at that rank's storage and its share of the data.",
    OTHER: "The time is in the loop's own code: look for work that only that rank does, such as logging.",
}
_SLOW_DEVICE = "Look for a slow or shared device or host, and for larger batches on that rank."


class Straggler(BuiltIn):
    """Ranks that wait for each other all take equally long, so it is their own work that is compared."""

    id = "straggler"
    needs = "the step times of two ranks or more"

    share = 0.15
    step_seconds = 0.005
    seconds = 0.3

    def __init__(self) -> None:
        self.times: dict[str, Sample] = {_WHOLE: Sample(2048)}
        self.spent = self.kept_waiting = 0.0

    def on_steps(self, block: StepBlock) -> None:
        if block.mode is not ModeKeys.TRAIN or not self.context.compared or not block.durations.any():
            return
        whole, total = self.times[_WHOLE], float(block.durations.sum())
        self.spent += total
        self.kept_waiting += total * (1 - self.context.own_share)
        for phase in block.phases:
            if phase not in self.times and len(self.times) < _MOST_PHASES:
                self.times[phase] = whole.zeros_like()
        for phase, sample in self.times.items():
            spent = block.durations if phase == _WHOLE else block.phases.get(phase, 0 * block.durations)
            sample.add(block.steps, np.maximum(spent, 0) / 1e9)

    def compare(self, ranks: Mapping[str, Straggler], run: Run) -> None:
        ranks = {worker: each for worker, each in ranks.items() if each.times[_WHOLE].seen}
        if len(ranks) < 2:
            return
        steps = reduce(np.intersect1d, (each.times[_WHOLE].steps for each in ranks.values()))[
            _SETTLING_STEPS:
        ]
        if len(steps) < 2 * _SHORTEST_PART:
            return
        self.has_data = True
        phases = list(dict.fromkeys(phase for each in ranks.values() for phase in each.times))
        times = {phase: np.array([each.at(phase, steps) for each in ranks.values()]) for phase in phases}
        # Where no wait was seen, it is in the backward pass, which is where gradients are averaged.
        waits = WAIT if WAIT in times else BACKWARD
        whole = times.pop(_WHOLE)
        own = whole - sum(times.pop(phase, 0) for phase in (waits, CHECKPOINT))
        lower, upper = np.sort(own, axis=0)[len(ranks) // 2 - 1 :][:2]
        usual = np.where(own <= lower, upper, lower)  # For each rank, the median of the others.
        excess = own - usual
        parts = np.array_split(np.arange(len(steps)), min(len(steps) // _SHORTEST_PART, _MOST_PARTS))
        contention = max(each.kept_waiting / max(each.spent, 1) for each in ranks.values())
        found = [self._late_rows(excess[rank], whole[rank], parts, contention) for rank in range(len(ranks))]
        lost = {rank: float(excess[rank, rows].sum()) for rank, rows in enumerate(found) if len(rows)}
        if not lost:
            return
        order = sorted(lost, key=lambda rank: -lost[rank])
        rank, rows, workers = order[0], found[order[0]], list(ranks)
        first, last = int(steps[rows[0]]), int(steps[rows[-1]])
        mine, theirs, step = (float(each[rows].mean()) for each in (own[rank], usual[rank], whole[rank]))
        seconds = (mine - theirs) * (last + 1 - first)
        if seconds < self.seconds:
            return
        extra = {
            phase: float(spent[rank, rows].mean() - np.median(np.delete(spent[:, rows].mean(axis=1), rank)))
            for phase, spent in times.items()
        }
        phase = max(extra, key=extra.__getitem__, default=OTHER)
        place = "outside any phase" if phase == OTHER else f"in the phase {phase}"
        evidence = (
            f"{workers[rank]} needed {duration(mine)} for its own part of a step {between(first, last)}, "
            f"where the others needed {duration(theirs)}. It lost most {place}. "
            f"Waiting for it took {percent((mine - theirs) / step)} of their time, "
            f"{duration(seconds)} in all."
        )
        numbers = {"own": mine, "others": theirs, "share": (mine - theirs) / step, "seconds": seconds}
        slow = [workers[each] for each in order]
        self.conclude(first, slow, evidence, _ADVICE.get(phase, _SLOW_DEVICE), numbers, worker=slow[0])

    def at(self, phase: str, steps: Ints) -> Floats:
        sample = self.times.get(phase)
        return np.zeros(len(steps)) if sample is None else np.interp(steps, sample.steps, sample.values)

    def _late_rows(self, excess: Floats, whole: Floats, parts: list[Ints], contention: float) -> Ints:
        """All, if it was late throughout. Or else the longest run of parts in which it was plainly late."""

        def is_late(rows: Ints, share: float) -> bool:
            return bool(excess[rows].mean() >= max(self.step_seconds, share * whole[rows].mean()))

        everything = np.concatenate(parts)
        if is_late(everything, self.share) and all(is_late(part, self.share / 2) for part in parts):
            return everything
        # Ranks on a busy machine take turns at being late, for seconds on end.
        best: list[Ints] = []
        run: list[Ints] = []
        for part in parts:
            run = [*run, part] if is_late(part, self.share + _NOISE * contention) else []
            best = max(best, run, key=len)
        if len(best) < max(2, len(parts) // 4):
            return everything[:0]
        rows = np.concatenate(best)
        late_by = excess[rows]
        if -late_by[late_by < 0].sum() > 0.1 * late_by.sum():
            return rows[:0]
        late = excess >= 0.7 * late_by.mean()
        first = rows[late[rows].argmax()]
        while first and late[first - 1]:
            first -= 1
        return np.arange(first, rows[-1] + 1)
