"""What is kept of a tensor: its statistics and its exponential histogram."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from otel_ml.tensors._moments import Moments, combine

SCALE = 3  # Eight buckets to each doubling, so a bucket is 9% wide.
MIN_SCALE = -10  # OpenTelemetry's lowest, where two buckets hold every float64.


class Buckets(NamedTuple):
    """One sign's counts. Bucket `i` holds magnitudes in `(base**i, base**(i + 1)]`, base `2**2**-scale`."""

    offset: int = 0
    bucket_counts: Sequence[int] = ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Buckets):
            return NotImplemented
        return self.offset == other.offset and tuple(self.bucket_counts) == tuple(other.bucket_counts)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.offset, *self.bucket_counts))


class Summary(NamedTuple):
    """The distribution of an array. All but `nan_count` and `inf_count` describes its finite values."""

    count: int  # type: ignore[assignment]  # It hides tuple.count; nothing else is as cheap to build.
    min: float
    max: float
    mean: float
    std: float
    l2: float
    zero_count: int
    nan_count: int
    inf_count: int
    scale: int
    positive: Buckets
    negative: Buckets
    magnitudes: bool = False

    def downscale(self, scale: int) -> Summary:
        """The same values in the wider buckets of a lower scale."""
        if scale == self.scale:
            return self
        if not MIN_SCALE <= scale <= self.scale:
            raise ValueError(f"scale must be from {MIN_SCALE} to {self.scale}, not {scale}")
        steps = self.scale - scale
        positive, negative = _coarsen(self.positive, steps), _coarsen(self.negative, steps)
        return Summary(*self[:9], scale, positive, negative, self.magnitudes)

    def fit(self, max_scale: int, max_size: int) -> Summary:
        """Downscale to `max_scale` at most, and as little as leaves each sign `max_size` buckets at most."""
        if max_size < 2:
            raise ValueError(f"max_size must be 2 or more, not {max_size}")
        steps = max(self.scale - max_scale, 0)
        if not steps and len(self.positive.bucket_counts) <= max_size >= len(self.negative.bucket_counts):
            return self
        while max(_size(self.positive, steps), _size(self.negative, steps)) > max_size:
            steps += 1
        return self.downscale(self.scale - steps)

    def quantile(self, q: float) -> float:
        """Estimate the value with a fraction `q` of the others below it, to within its bucket."""
        if not 0 <= q <= 1:
            raise ValueError(f"q must be from 0 to 1, not {q}")
        rank = math.ceil(q * self.count)
        if rank <= 1 and q < 1:
            return self.min
        for sign, index, count in _ascending(self):
            if rank <= count and q * self.count <= self.count - 1:
                position = index + 0.5 + sign * ((rank - 0.5) / count - 0.5)
                magnitude = math.pow(2.0, min(math.ldexp(position, -self.scale), 1023.999))
                return min(max(sign * magnitude, self.min), self.max)
            rank -= count
        return self.max

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Summary):
            return NotImplemented
        return _identity(self) == _identity(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __repr__(self) -> str:
        shown = [f"count={self.count}"]
        if self.count:
            shown += [f"{name}={getattr(self, name):.4g}" for name in ("min", "max", "mean", "std")]
        extras = ("zero_count", "nan_count", "inf_count", "magnitudes")
        shown += [f"{name}={value}" for name in extras if (value := getattr(self, name))]
        return f"Summary({', '.join(shown)})"


EMPTY = Summary(0, math.nan, math.nan, math.nan, math.nan, 0.0, 0, 0, 0, SCALE, Buckets(), Buckets())


def merge(summaries: Iterable[Summary]) -> Summary:
    """The summary of all their values together, at the lowest of their scales."""
    parts = list(summaries)
    scale = min((part.scale for part in parts), default=SCALE)
    filled = [part.downscale(scale) for part in parts if part.count]
    moments = functools.reduce(combine, (Moments(p.count, p.mean, p.std) for p in filled), Moments())
    return Summary(
        count=moments.size,
        min=min((part.min for part in filled), default=math.nan),
        max=max((part.max for part in filled), default=math.nan),
        mean=moments.mean,
        std=moments.std,
        l2=math.hypot(*(part.l2 for part in filled)),
        zero_count=sum(part.zero_count for part in parts),
        nan_count=sum(part.nan_count for part in parts),
        inf_count=sum(part.inf_count for part in parts),
        scale=scale,
        positive=_add([part.positive for part in filled]),
        negative=_add([part.negative for part in filled]),
        magnitudes=any(part.magnitudes for part in parts),
    )


def _identity(summary: Summary) -> tuple[object, ...]:
    """The fields to compare. Without values the statistics are NaN, which is not equal to itself."""
    return summary[:] if summary.count else summary[6:]


def _size(buckets: Buckets, steps: int) -> int:
    """How many buckets are left `steps` scales lower."""
    offset, counts = buckets
    return ((offset + len(counts) - 1) >> steps) - (offset >> steps) + 1 if counts else 0


def _coarsen(buckets: Buckets, steps: int) -> Buckets:
    offset = buckets.offset >> steps
    counts = [0] * _size(buckets, steps)
    for index, count in enumerate(buckets.bucket_counts, buckets.offset):
        counts[(index >> steps) - offset] += count
    return Buckets(offset, tuple(counts))


def _add(parts: list[Buckets]) -> Buckets:
    parts = [part for part in parts if part.bucket_counts]
    if not parts:
        return Buckets()
    offset = min(part.offset for part in parts)
    counts = [0] * (max(part.offset + len(part.bucket_counts) for part in parts) - offset)
    for part in parts:
        shared = slice(part.offset - offset, part.offset - offset + len(part.bucket_counts))
        counts[shared] = map(operator.add, counts[shared], part.bucket_counts)
    return Buckets(offset, tuple(counts))


def _ascending(summary: Summary) -> Iterator[tuple[int, int, int]]:
    """Every bucket's sign, index and count, from the lowest values to the highest."""
    negative, positive = summary.negative, summary.positive
    for index, count in reversed(list(enumerate(negative.bucket_counts, negative.offset))):
        yield -1, index, count
    yield 0, 0, summary.zero_count
    for index, count in enumerate(positive.bucket_counts, positive.offset):
        yield 1, index, count
