"""The summary in NumPy alone, for installations that had no C compiler."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from otel_ml.tensors._moments import Moments, combine, from_sums, unit_for
from otel_ml.tensors._slots import FLOAT64, from_counts
from otel_ml.tensors._values import Values
from otel_ml.tensors.summary import Summary

_CARRIES = np.array(FLOAT64.carries, np.int64)
_SLOTS = 1 << 14  # Of each sign. The last eight belong to no finite value.
_LOWEST = 7  # The slot of the smallest normal float64, where OpenTelemetry also puts everything below it.


def summarize(values: Values) -> Summary:
    counts = np.zeros(2 * _SLOTS, np.int64)
    moments, low, high, nans, infs = Moments(), math.inf, -math.inf, 0, 0
    for chunk in values.doubles():
        least, most = float(chunk.min()), float(chunk.max())
        if not (math.isfinite(least) and math.isfinite(most)):
            nans += int(np.count_nonzero(np.isnan(chunk)))
            infs += int(np.count_nonzero(np.isinf(chunk)))
            chunk = chunk[np.isfinite(chunk)]
            if not chunk.size:
                continue
            least, most = float(chunk.min()), float(chunk.max())
        low, high = min(low, least), max(high, most)
        moments = combine(moments, _moments(chunk, least, most))
        found = np.bincount(_slots(chunk))
        counts[: found.size] += found
    table = counts.reshape(2, _SLOTS)
    table[:, _LOWEST] += table[:, :_LOWEST].sum(axis=1)
    return from_counts(table[:, _LOWEST:-8], _LOWEST - 8 * FLOAT64.bias, moments, low, high, nans, infs)


def _slots(chunk: NDArray[np.float64]) -> NDArray[np.intp]:
    """Each value's slot. Subtracting one wraps the zeros round into the last slot of either sign."""
    below = chunk.view(np.int64) - 1
    eighths = below >> FLOAT64.shift
    eighths &= 7
    below += _CARRIES.take(eighths)
    below >>= FLOAT64.shift
    below &= 2 * _SLOTS - 1
    return below.astype(np.intp, copy=False)


def _moments(chunk: NDArray[np.float64], least: float, most: float) -> Moments:
    if least == most:
        return Moments(chunk.size, least, 0.0)
    unit = unit_for(max(-least, most))
    distances = chunk / unit
    center = float(distances.sum()) / chunk.size
    distances -= center
    total = float(distances.sum())
    distances *= distances  # np.dot would wake the BLAS threads.
    return from_sums(chunk.size, unit, center, total, float(distances.sum()))
