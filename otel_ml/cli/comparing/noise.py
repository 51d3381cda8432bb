"""Whether a part of a program got slower, or only the machine did.

On a shared machine the same code can take twice as long for a whole run, so a test of significance within
two runs raises false alarms. Two things tell the machine from the code: it slows the other parts too, and it
makes times ragged. A part is therefore excused as far as both allow. One that sleeps, or waits for a device,
is steady: it gets no excuse, and gives none. Where the system told how long a run waited for a core, that is
allowed for as well.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from otel_ml.cli.bins import Floats

FEWEST_SAMPLES = 5

_STEADY = 0.015  # Raggedness up to this is a timer's.
_EXCUSE_PER_RAGGEDNESS, _GREATEST_EXCUSE = 50, 4.0
_UNEVEN = 1.3  # A busy machine slows some parts more than others: by this power of its factor.
_FAST_MARGINS, _MEAN_MARGINS = (0.02, 0.25), (0.1, 0.75)  # The least and the most.
_TURN = 0.002  # A part that is longer than a scheduler's turn cannot slip between interruptions.
_SHORTER = 1 / 3
_LEAST_WITNESS = 0.1  # Of a part's time. What is shorter is interrupted too seldom for its mean to tell.
_OUTLIERS = 3


class Times(NamedTuple):
    """One part's times in one run, in seconds."""

    samples: int
    fast: float  # The 10th percentile. Interruptions only add time, so this end is the quietest.
    slow: float  # The 95th, or lower where only a few samples would lie above that.
    mean: float  # With the few greatest cut down to the next, for a lone hiccup is no slowdown.
    raggedness: float  # The spread of the fastest quarter, as a share.
    own_share: float  # Of the run's time, what was not spent waiting for a core.

    @classmethod
    def of(cls, times: Floats, samples: int | None = None, own_share: float = 1.0) -> Times:
        """`times` may be evenly spaced quantiles that stand for more `samples`."""
        samples = samples or len(times)
        usual = 1 - min(_OUTLIERS / samples, 0.5)
        shares = [0.05, 0.1, 0.25, min(usual, 0.95), min(usual, 0.995)]
        fastest, fast, quartile, slow, cut = np.quantile(times, shares).tolist()
        mean = float(np.minimum(times, cut).mean())
        return cls(samples, fast, slow, mean, quartile / fastest - 1 if fastest > 0 else 0.0, own_share)

    @property
    def excuse(self) -> float:
        """The most that a busy machine can have slowed a part that is so ragged."""
        return min(1 + _EXCUSE_PER_RAGGEDNESS * max(self.raggedness - _STEADY, 0), _GREATEST_EXCUSE)


class Pair(NamedTuple):
    before: Times
    after: Times

    @property
    def raggedness(self) -> float:
        return max(self.before.raggedness, self.after.raggedness)


def change(part: Pair, others: Sequence[Pair]) -> float:
    """The seconds that the part gained or lost beyond the noise. 0 if it did neither."""
    others = [other for other in others if other.before.fast > 0 and other.after.fast > 0]
    gained = max(_every_time(part, others), _at_times(part, others))
    part, *others = (Pair(after, before) for before, after in (part, *others))
    return gained or 0.0 - max(_every_time(part, others), _at_times(part, others))


def _every_time(part: Pair, others: Sequence[Pair]) -> float:
    before, after = part

    def slowing(other: Pair) -> float:
        """A far shorter part's fastest times escaped what this one's could not, so its mean counts too."""
        of_means = other.after.mean / other.before.mean if other.before.fast < _SHORTER * before.fast else 1
        return max(other.after.fast / other.before.fast, of_means, 1)

    witnessed = [slowing(other) for other in others if other.raggedness > _STEADY]
    machine = min(after.excuse, statistics.median_low(witnessed or [_GREATEST_EXCUSE]))
    raggedness = min(before.raggedness, after.raggedness)
    chance = 2 * raggedness / min(before.samples, after.samples) ** 0.5
    # Where even the fastest times are far apart, few escaped the load, and `fast` is as unsure as they are.
    margin = max(_within(4 * raggedness, _FAST_MARGINS), after.raggedness) + chance
    expected = before.fast
    if before.fast > _TURN and after.raggedness > _STEADY:
        expected = max(expected, min(expected, before.mean * before.own_share) / after.own_share)
    is_slower = after.fast > expected * machine**_UNEVEN * (1 + margin)
    return after.fast - expected * machine if is_slower else 0.0


def _at_times(part: Pair, others: Sequence[Pair]) -> float:
    """Its mean grew by more than any other's, or its slow times by far more than any other was held up."""
    before, after = part
    crowding = max(before.own_share / after.own_share, 1)
    witnesses = [other for other in others if other.before.mean > _LEAST_WITNESS * before.mean]
    if not witnesses:
        expected = before.mean * after.excuse * crowding
        return after.mean - expected if after.mean > expected * (1 + _MEAN_MARGINS[1]) else 0.0
    machine = max(crowding, *(other.after.mean / other.before.mean for other in witnesses))
    unrest = max(times.mean / times.fast - 1 for other in witnesses for times in other)
    if after.mean > before.mean * machine**_UNEVEN * (1 + _within(5 * unrest, _MEAN_MARGINS)):
        return after.mean - before.mean * machine
    held_up = max(other.after.slow - other.after.fast for other in witnesses)
    if after.slow > 2 * (before.slow + held_up + max(after.fast - before.fast, 0)):
        return max(after.mean - before.mean, 0)
    return 0.0


def _within(value: float, limits: tuple[float, float]) -> float:
    return min(max(value, limits[0]), limits[1])
