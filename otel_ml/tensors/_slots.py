"""Find a float's bucket from its bits alone, since a floating logarithm misplaces values near a bound.

The exponent and the top three bits of the mantissa cut each doubling into eighths. At scale 3, eighth `j`
starts in bucket `j` of that doubling and holds at most one bound. Adding `carries[j]` to the bits overflows
into the next eighth exactly from that bound on, so the top bits of the sum, the *slot*, number the bucket.
One is subtracted first because a bucket includes its upper bound:

    below = bits - 1
    slot = (below + carries[(below >> shift) & 7]) >> shift
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from otel_ml.tensors._moments import Moments
from otel_ml.tensors.summary import SCALE, Buckets, Summary


class Format(NamedTuple):
    """An IEEE 754 binary format."""

    mantissa_bits: int
    bias: int

    @property
    def shift(self) -> int:
        return self.mantissa_bits - SCALE

    @property
    def smallest_normal(self) -> int:
        """The bits of the smallest normal value."""
        return 1 << self.mantissa_bits

    @property
    def infinity(self) -> int:
        """The bits of infinity. Every finite magnitude is below, and every NaN above."""
        return (2 * self.bias + 1) << self.mantissa_bits

    @property
    def carries(self) -> list[int]:
        return [((8 + j + 1) << self.shift) - self._bound(j + 1) for j in range(8)]

    def _bound(self, j: int) -> int:
        """The significand of `2**(j / 8)`, rounded down."""
        return math.isqrt(math.isqrt(math.isqrt(1 << (j + 8 * self.mantissa_bits))))


FLOAT32 = Format(23, 127)
FLOAT64 = Format(52, 1023)


def from_counts(
    counts: NDArray[Any], first: int, moments: Moments, low: float, high: float, nans: int, infs: int
) -> Summary:
    """Assemble a summary. `counts` has a positive and a negative row, which start at bucket `first`."""
    if not moments.size:
        low = high = math.nan
    positive, negative = _trim(counts[0], first), _trim(counts[1], first)
    zeros = moments.size - sum(positive.bucket_counts) - sum(negative.bucket_counts)
    size, mean, std, _ = moments
    return Summary(size, low, high, mean, std, moments.l2, zeros, nans, infs, SCALE, positive, negative)


def _trim(counts: NDArray[Any], first: int) -> Buckets:
    used = np.flatnonzero(counts != 0)
    if not used.size:
        return Buckets()
    return Buckets(first + int(used[0]), tuple(counts[used[0] : used[-1] + 1].tolist()))
