"""Charts that are one line high."""

from __future__ import annotations

import math

import numpy as np

from otel_ml.cli.bins import Floats, bins
from otel_ml.tensors import Summary

NOT_FINITE = "!"

_HEIGHTS = "▁▂▃▄▅▆▇█"
_EIGHTHS = " ▏▎▍▌▋▊▉"
# A value this far from its neighbours, as a share of the whole range, is drawn in place of them.
_SPIKE = 0.3


def bar(share: float, width: int) -> str:
    whole, eighths = divmod(math.ceil(min(share, 1) * width * 8), 8)
    return ("█" * whole + _EIGHTHS[eighths]).rstrip()


def sparkline(values: Floats, width: int, from_zero: bool = False) -> str:
    """At most `width` cells. A cell shows the median of its values, unless one is a spike or not finite."""
    finite = np.isfinite(values)
    if not finite.any():
        return NOT_FINITE * min(width, len(values))
    with np.errstate(under="ignore"):
        values = values / (np.abs(values[finite]).max() or 1)  # So that no difference overflows.
    spread = float(np.ptp(values[finite]))
    cells = [_cell(part, spread) for part in np.array_split(values, min(width, len(values)))]
    # The scale also spans the bulk of the values, or the medians of mere noise would look like a trend.
    spanned = [*filter(math.isfinite, cells), *np.percentile(values[finite], [10, 90]).tolist()]
    low, high = min(0, *spanned) if from_zero else min(spanned), max(spanned)
    return "".join(
        _height((cell - low) / (high - low) if high > low else 0) if math.isfinite(cell) else NOT_FINITE
        for cell in cells
    )


def distribution(summary: Summary, width: int) -> str:
    """A histogram from `min` to `max`. Only a cell that has no values is blank."""
    if not summary.count:
        return ""
    if not summary.min < summary.max:
        return _HEIGHTS[-1].center(width)
    edges, counts = bins(summary)
    unit = max(abs(summary.min), abs(summary.max))
    with np.errstate(all="ignore"):
        borders = np.linspace(summary.min / unit, summary.max / unit, width + 1)[1:-1]
        below = np.interp(borders, edges / unit, np.cumsum([0, *counts]))
    cells = np.diff([0, *below, counts.sum()])
    return "".join(_height(cell / cells.max()) if cell > 0 else " " for cell in cells)


def _cell(values: Floats, spread: float) -> float:
    if not np.isfinite(values).all():
        return math.nan
    median = float(np.median(values))
    farthest = float(max(values.max(), values.min(), key=lambda value: abs(value - median)))
    if len(values) == 2:  # Both are equally far, and up is the direction that matters.
        farthest = float(values.max())
    return farthest if abs(farthest - median) > _SPIKE * spread else median


def _height(share: float) -> str:
    return _HEIGHTS[round(share * (len(_HEIGHTS) - 1))]
