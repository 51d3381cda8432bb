"""Fewer steps to read, and fewer points for a curve, with none of its spikes lost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from otel_ml.cli.bins import Floats
from otel_ml.store.table import Ints, Series

_TREND_POINTS = 120
_LEAST_PER_TREND_POINT = 7


def evenly(steps: Sequence[int], most: int) -> list[int]:
    """At most so many, with the first and the last among them."""
    return [steps[i] for i in np.linspace(0, len(steps) - 1, min(most, len(steps))).round().astype(int)]


def stretches(length: int, most: int) -> list[slice]:
    """At most so many neighbouring parts, of nearly equal size."""
    borders = np.linspace(0, length, min(length, most) + 1).round().astype(int).tolist()
    return [slice(*pair) for pair in itertools.pairwise(borders)]


def thin(steps: Ints, values: Floats, most: int) -> Series:
    """Both ends, and each stretch's least value, greatest value and first that is not finite."""
    if len(values) <= most:
        return steps, values
    kept = {0, len(values) - 1}
    for stretch in stretches(len(values), most // 2):
        part = values[stretch]
        finite = np.isfinite(part)
        picks = np.where(finite, part, np.inf).argmin(), np.where(finite, part, -np.inf).argmax()
        kept.update(stretch.start + int(pick) for pick in (*picks, *np.flatnonzero(~finite)[:1]))
    rows = sorted(kept)
    return steps[rows], values[rows]


def trend(steps: Ints, values: Floats) -> Series:
    """The medians of stretches, each at its middle step."""
    parts = stretches(len(values), min(_TREND_POINTS, math.ceil(len(values) / _LEAST_PER_TREND_POINT)))
    return middles(steps, parts), np.array([_median(values[part]) for part in parts])


def middles(steps: Ints, parts: list[slice]) -> Ints:
    return steps[[(part.start + part.stop - 1) // 2 for part in parts]]


def _median(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(np.sort(finite)[(len(finite) - 1) // 2]) if len(finite) else math.nan
