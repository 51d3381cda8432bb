"""Means and deviations that combine without overflow, underflow or cancellation."""

from __future__ import annotations

import math
from typing import NamedTuple


class Moments(NamedTuple):
    size: int = 0
    mean: float = math.nan
    std: float = math.nan
    # What rounding took from `mean`. It matters when the values differ only in their last digits.
    remainder: float = 0.0

    @property
    def l2(self) -> float:
        if not self.size:
            return 0.0
        unit = unit_for(max(abs(self.mean), self.std))
        mean, std = self.mean / unit, self.std / unit
        return math.sqrt(self.size * (mean * mean + std * std)) * unit


def unit_for(peak: float) -> float:
    """A power of two near `peak`. Dividing by it is exact, and leaves room to square and add."""
    return math.ldexp(1.0, max(math.frexp(peak)[1] - 1, -1022))


def from_sums(size: int, unit: float, center: float, total: float, squares: float) -> Moments:
    """The moments of values whose distances from `center`, in `unit`s, have this sum and sum of squares."""
    if not size:
        return Moments()
    shift = total / size
    mean = center + shift
    std = math.sqrt(max(squares / size - shift * shift, 0.0))
    return Moments(size, mean * unit, std * unit, (shift - (mean - center)) * unit)


def combine(large: Moments, small: Moments) -> Moments:
    """The moments of two groups of values taken together."""
    if large.size < small.size:
        large, small = small, large
    if not small.size:
        return large
    size = large.size + small.size
    most, rest = large.size / size, small.size / size
    unit = unit_for(max(abs(large.mean), abs(small.mean), large.std, small.std))
    center = large.mean / unit
    gap = (small.mean / unit - center) + (small.remainder - large.remainder) / unit
    shift = large.remainder / unit + gap * rest
    mean = center + shift
    variance = most * (large.std / unit) ** 2 + rest * (small.std / unit) ** 2 + most * rest * gap * gap
    return Moments(size, mean * unit, math.sqrt(variance) * unit, (shift - (mean - center)) * unit)
