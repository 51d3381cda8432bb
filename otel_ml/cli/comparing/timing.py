"""How the time of each phase and component changed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from otel_ml.cli.bins import Floats, bins
from otel_ml.cli.comparing import noise
from otel_ml.cli.comparing.noise import Pair, Times
from otel_ml.cli.contents import OTHER, WAIT, Contents, own_work
from otel_ml.collections import ModeKeys
from otel_ml.store import components
from otel_ml.store.notes import LOAD
from otel_ml.store.table import Ints, StepBlock
from otel_ml.tensors import Summary

_WARM_UP_SHARE, _LONGEST_WARM_UP = 0.1, 20
# A change that is smaller than either is not worth acting on.
_LEAST_SECONDS, _LEAST_SHARE = 1e-4, 0.02
_QUANTILES = (np.arange(1000) + 0.5) / 1000
_NARROW = 0.03
_RAGGEDNESS_OF_A_BUCKET = 0.02  # What equal times seem to have, once they are spread over their bucket.
_MOST_WITNESSES = 50


class Change(NamedTuple):
    """Of the mean time of a step, a phase within a step, or a component's call. Times are in seconds."""

    mode: str
    name: str
    before: float | None  # None in the run that does not have it.
    after: float | None
    added: float | None  # Beyond the noise, so 0 within it. None if there is too little to tell by.
    pipeline: str | None = None

    @property
    def share(self) -> float:
        """Of the time before."""
        return self.added / self.before if self.added and self.before else 0.0

    @property
    def is_slower(self) -> bool:
        return self.added is not None and self.added > 0

    @property
    def verdict(self) -> str:
        if self.added is None:
            return "added" if self.before is None else "removed" if self.after is None else "too few"
        return "slower" if self.added > 0 else "faster" if self.added < 0 else "same"


class Steps(NamedTuple):
    """One mode's whole step, and its phases. With several ranks, those of each run's busiest."""

    step: Change
    phases: list[Change]
    workers: tuple[str, str]


class _Paced(NamedTuple):
    worker: str
    table: StepBlock
    own_share: float

    def spent(self, phase: str) -> Floats:
        return _warm(self.table.phases.get(phase, np.zeros_like(self.table.durations)))

    def times(self, phase: str) -> Times:
        return Times.of(self.spent(phase), own_share=self.own_share)


def of_steps(first: Contents, second: Contents) -> Iterator[Steps]:
    for mode in (mode for mode in first.modes if mode in second.modes):
        before, after = _busiest(first, mode), _busiest(second, mode)
        if len(before.table.steps) and len(after.table.steps):
            yield Steps(*_of_tables(before, after), (before.worker, after.worker))


def _busiest(contents: Contents, mode: ModeKeys) -> _Paced:
    """The others wait for it, so its phases are those that set the pace."""

    def mean_work(worker: str) -> float:
        busy = _warm(own_work(contents.table(mode, worker)))
        return Times.of(busy).mean if len(busy) else -1

    worker = max(contents.workers, key=mean_work) if len(contents.workers) > 1 else contents.workers[0]
    table = contents.table(mode, worker)
    return _Paced(worker, table, _own_share(contents, worker, table))


def _own_share(contents: Contents, worker: str, table: StepBlock) -> float:
    """How much of those steps' time other programs left to the worker. Each note holds until the next."""
    noted = [(note.time, note.data.get("own_share")) for note in contents.run.notes(LOAD, worker)]
    valid = sorted((time, share) for time, share in noted if isinstance(share, float) and 0 < share <= 1)
    shares = np.array([1.0, *(share for _, share in valid)])
    of_each_step = shares[np.searchsorted([time for time, _ in valid], table.starts, side="right")]
    return float(np.average(of_each_step, weights=table.durations.clip(1))) if len(table.steps) else 1.0


def _warm(nanoseconds: Ints) -> Floats:
    """In seconds, without the first steps, which compile and fill caches."""
    skipped = min(max(round(_WARM_UP_SHARE * len(nanoseconds)), len(nanoseconds) > 1), _LONGEST_WARM_UP)
    seconds: Floats = nanoseconds[skipped:].clip(0) / 1e9
    return seconds


def _of_tables(before: _Paced, after: _Paced) -> tuple[Change, list[Change]]:
    mode = before.table.mode.name.lower()
    whole = _warm(before.table.durations), _warm(after.table.durations)
    step = Change(mode, "step", float(whole[0].mean()), float(whole[1].mean()), None)
    if min(map(len, whole)) < noise.FEWEST_SAMPLES:
        return step, []
    names = sorted({**after.table.phases, **before.table.phases}, key=lambda name: name == OTHER)
    pairs = {name: Pair(before.times(name), after.times(name)) for name in names}
    phases = []
    for name, pair in pairs.items():
        others = [other for key, other in pairs.items() if key != name]
        added = noise.change(pair, others) or _of_a_rare_phase(before.spent(name), after.spent(name), others)
        if name == WAIT:  # It holds the noise of every other rank too.
            added = _if_doubled(added, pair)
        means = [
            float(run.spent(name).mean()) if name in run.table.phases else None for run in (before, after)
        ]
        if any(means):
            phases.append(Change(mode, name, means[0], means[1], _worth_acting_on(added, whole[0].mean())))
    # Time that only moved from one phase to another is no change of the step.
    added = sum(phase.added or 0 for phase in phases)
    return _modest(step._replace(added=_worth_acting_on(added, whole[0].mean()))), [*map(_modest, phases)]


def _of_a_rare_phase(before: Floats, after: Floats, others: list[Pair]) -> float:
    """One such as a checkpoint is judged by the few steps that have it, and then spread over all."""
    ran = before[before > 0], after[after > 0]
    if min(map(len, ran)) < 2 or len(ran[1]) > len(after) / 2:
        return 0.0
    pair = Pair(*map(Times.of, ran))
    return _if_doubled(noise.change(pair, others), pair) * len(ran[1]) / len(after)


def _if_doubled(added: float, pair: Pair) -> float:
    return added if abs(added) >= min(pair.before.mean, pair.after.mean) else 0.0


def _modest(change: Change) -> Change:
    """Nothing is called faster by more than its mean fell, however busy the machine may have been."""
    fell = min((change.after or 0) - (change.before or 0), 0.0)
    return change if change.added is None else change._replace(added=max(change.added, fell))


def _worth_acting_on(added: float, whole: float) -> float:
    return added if abs(added) >= max(_LEAST_SECONDS, _LEAST_SHARE * whole) else 0.0


def of_components(first: Contents, second: Contents) -> Iterator[Change]:
    before, after = (
        {(row.mode, row.pipeline, row.name): row.duration for row in components.read(contents.run)}
        for contents in (first, second)
    )
    pairs = {
        key: Pair(_times(before[key]), _times(after[key]))
        for key in after
        if key in before and min(before[key].count, after[key].count) >= noise.FEWEST_SAMPLES
    }
    added, witnesses = {}, [*pairs.items()][:_MOST_WITNESSES]
    for key, pair in pairs.items():
        # A stage slows its pipeline, which is thus no witness for it.
        others = [other for place, other in witnesses if place not in (key, _pipeline_of(key))]
        added[key] = _worth_acting_on(noise.change(pair, others), before[key].mean)
    for whole in {*map(_pipeline_of, added)}.intersection(added):
        # A stage is steadier than its pipeline, so it can show what the whole hides. Stages may nest: no sum.
        stages = [
            added[key] * after[key].count / after[whole].count for key in added if _pipeline_of(key) == whole
        ]
        added[whole] = added[whole] or _worth_acting_on(max(stages) + min(stages), before[whole].mean)
    for key in {**after, **before}:
        mode, pipeline, name = key
        mean_before, mean_after = (calls[key].mean if key in calls else None for calls in (before, after))
        yield _modest(Change(mode, name, mean_before, mean_after, added.get(key), pipeline))


def _pipeline_of(key: tuple[str, str, str]) -> tuple[str, str, str]:
    mode, pipeline, _ = key
    return mode, pipeline, pipeline


def _times(calls: Summary) -> Times:
    """A bucket is 9% wide, so times that hardly vary are better told by their mean and spread."""
    if calls.std <= _NARROW * calls.mean:
        return Times.of(calls.mean + calls.std * (2 * _QUANTILES - 1), calls.count)
    edges, counts = bins(calls)
    times = Times.of(np.interp(_QUANTILES * calls.count, [0, *counts.cumsum()], edges), calls.count)
    return times._replace(raggedness=0.0) if times.raggedness <= _RAGGEDNESS_OF_A_BUCKET else times
