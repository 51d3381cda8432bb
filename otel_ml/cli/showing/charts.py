"""Charts that are one line high."""

from __future__ import annotations

import math

import numpy as np

from otel_ml.cli.bins import Floats, even_counts
from otel_ml.tensors import Summary

NOT_FINITE = "!"

_HEIGHTS = "▁▂▃▄▅▆▇█"
_EIGHTHS = " ▏▎▍▌▋▊▉"
# A spike is farther from its neighbours than this share of the whole range, and than so many usual jumps.
_SPIKE_SHARE, _SPIKE_JUMPS = 0.25, 8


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
    known = values[finite]
    jump = np.median(np.abs(np.diff(known, prepend=known[0])))
    spike, usual = float(max(_SPIKE_SHARE * np.ptp(known), _SPIKE_JUMPS * jump)), float(np.median(known))
    cells = [_cell(part, spike, usual) for part in np.array_split(values, min(width, len(values)))]
    # The scale also spans the bulk of the values, or the medians of mere noise would look like a trend.
    spanned = [*filter(math.isfinite, cells), *np.percentile(known, [10, 90]).tolist()]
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
    cells = even_counts(summary, width)
    return "".join(_height(cell / cells.max()) if cell > 0 else " " for cell in cells)


def _cell(values: Floats, spike: float, usual: float) -> float:
    if not np.isfinite(values).all():
        return math.nan
    median = float(np.median(values))
    spikes = [float(value) for value in (values.max(), values.min()) if abs(value - median) > spike]
    return max(spikes, key=lambda value: abs(value - usual), default=median)


def _height(share: float) -> str:
    return _HEIGHTS[round(share * (len(_HEIGHTS) - 1))]
