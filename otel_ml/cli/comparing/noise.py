"""Whether a part of a program got slower, or only the machine did.

On a shared machine the same code can take twice as long for a whole run, so a test of significance within two
runs raises false alarms. Two things tell the machine from the code: it slows the other parts too, and it makes
times ragged. A part is therefore excused as far as both allow. One that sleeps, or waits for a device, is
steady: it gets no excuse, and gives none.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from otel_ml.cli.bins import Floats

FEWEST_SAMPLES = 5

_STEADY = 0.02  # Raggedness up to this is a timer's.
_EXCUSE_PER_RAGGEDNESS, _GREATEST_EXCUSE = 25, 3.0
_UNEVEN = 1.3  # A busy machine slows some parts more than others: by this power of its factor.
_LEAST_MARGIN, _MOST_MARGIN = 0.02, 0.25
_MARGIN_OF_MEANS = 0.5
_LEAST_WITNESS = 0.1  # Beside a part, the others must take this share of its time for their mean to tell.
_OUTLIERS = 3


class Times(NamedTuple):
    """One part's times in one run, in seconds."""

    samples: int
    fast: float  # The 10th percentile. Interruptions only add time, so this end is the quietest.
    raggedness: float  # How far the median lies above the fastest, as a share of it.
    mean: float  # With the few greatest cut down to the next, for a lone hiccup is no slowdown.

    @classmethod
    def of(cls, times: Floats, samples: int | None = None) -> Times:
        """`times` may be evenly spaced quantiles that stand for more `samples`."""
        samples = samples or len(times)
        fastest, fast, median = np.percentile(times, [5, 10, 50]).tolist()
        cut = min(max(_OUTLIERS / samples, 0.005), 0.5)
        mean = float(np.minimum(times, np.quantile(times, 1 - cut)).mean())
        return cls(samples, fast, median / fastest - 1 if fastest > 0 else 0.0, mean)


class Pair(NamedTuple):
    before: Times
    after: Times

    @property
    def raggedness(self) -> float:
        return max(self.before.raggedness, self.after.raggedness)


def change(part: Pair, others: Sequence[Pair]) -> float:
    """The seconds that the part gained or lost beyond the noise. 0 if it did neither."""
    return _added(part, others) or -_added(Pair(*part[::-1]), [Pair(*other[::-1]) for other in others]) or 0.0


def _added(part: Pair, others: Sequence[Pair]) -> float:
    return max(_on_every_step(part, others), _on_some_steps(part, others))


def _on_every_step(part: Pair, others: Sequence[Pair]) -> float:
    before, after = part
    witnesses = [
        each.after.fast / each.before.fast
        for each in others
        if each.before.fast and each.raggedness > _STEADY
    ]
    machine = _excuse(after)
    if witnesses:
        machine = min(machine, max(statistics.median(witnesses), 1))
    chance = 2 * part.raggedness / min(before.samples, after.samples) ** 0.5
    margin = min(max(2 * part.raggedness, _LEAST_MARGIN), _MOST_MARGIN) + chance
    is_slower = after.fast > before.fast * machine**_UNEVEN * (1 + margin)
    return after.fast - before.fast * machine if is_slower else 0.0


def _on_some_steps(part: Pair, others: Sequence[Pair]) -> float:
    before, after = part
    rest_before, rest_after = (
        sum(each.before.mean for each in others),
        sum(each.after.mean for each in others),
    )
    machine = (
        max(rest_after / rest_before, 1) if rest_before > _LEAST_WITNESS * before.mean else _excuse(after)
    )
    is_slower = after.mean > before.mean * machine**_UNEVEN * (1 + _MARGIN_OF_MEANS)
    return after.mean - before.mean * machine if is_slower else 0.0


def _excuse(times: Times) -> float:
    """The most that a busy machine can have slowed a part that is so ragged."""
    return min(1 + _EXCUSE_PER_RAGGEDNESS * max(times.raggedness - _STEADY, 0), _GREATEST_EXCUSE)
