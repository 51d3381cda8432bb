"""A summary's exponential buckets as one row of bins along the number line."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from otel_ml.tensors import Buckets, Summary

Floats = NDArray[np.float64]

# The zeros get a bin of their own, too narrow to see, because some tools divide by a bin's width.
_ZERO_WIDTH = 1e-9


def bins(summary: Summary) -> tuple[Floats, Floats]:
    """Rising edges from `min` to `max`, and the count between each edge and the next."""
    below, above = _edges(summary.negative, summary.scale), _edges(summary.positive, summary.scale)
    zero = _ZERO_WIDTH * min([*below[:1], *above[:1], 1.0])
    edges = np.concatenate([-below[::-1], [-zero, zero], above])
    counts = [*_with_gap(summary.negative)[::-1], summary.zero_count, *_with_gap(summary.positive)]
    return edges.clip(summary.min, summary.max), np.array(counts, np.float64)


def even_counts(summary: Summary, width: int) -> Floats:
    """The counts in so many equal bins from `min` to `max`, which must differ."""
    edges, counts = bins(summary)
    unit = max(abs(summary.min), abs(summary.max))
    with np.errstate(all="ignore"):
        borders = np.linspace(summary.min / unit, summary.max / unit, width + 1)[1:-1]
        below = np.interp(borders, edges / unit, np.concatenate([[0], counts.cumsum()]))
    return np.diff([0, *below, counts.sum()])


def _edges(buckets: Buckets, scale: int) -> Floats:
    size = len(buckets.bucket_counts)
    with np.errstate(over="ignore", under="ignore"):
        edges: Floats = np.exp2((buckets.offset + np.arange(size + 1 if size else 0)) * 2.0**-scale)
    return edges


def _with_gap(buckets: Buckets) -> list[int]:
    """The counts, after that of the empty stretch between zero and the first bucket."""
    return [0, *buckets.bucket_counts] if len(buckets.bucket_counts) else []
