"""Components' statistics as text, 80 columns wide: for `print_stats`, the end of a run and `otel-ml show`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, TextIO

from otel_ml._faults import printable
from otel_ml._text import counted, percent

if TYPE_CHECKING:
    from otel_ml.store.components import ComponentStats
    from otel_ml.tensors import Summary

WIDTH = 80
_CELLS = 14
_AT_EXIT = 8  # Rows
_HEIGHTS = "▁▂▃▄▅▆▇█"
_IN_ASCII = str.maketrans(_HEIGHTS + "µ", "_.:-=+*#u")
_HEADINGS = {
    "predict": "Components, inference",
    "eval": "Components, evaluation",
    "train": "Components, training",
}
_COLUMNS = ("calls", "errors", "p50", "p95", "p99", "share")

Row = tuple[str, Sequence[str], str]  # A name, its figures and its histogram.


def lines(
    rows: Sequence[ComponentStats], limit: int | None = None, indent: str = "", stream: TextIO | None = None
) -> list[str]:
    """A table for each mode, of rows in the order of `merged`. They hold only what `stream` can encode."""
    shown = rows if limit is None or len(rows) <= limit + 1 else rows[:limit]
    body: list[Row] = []
    serves_only = all(row.mode == "predict" for row in rows)
    for mode, group in groupby(shown, lambda row: row.mode):
        body += _of_mode("Components" if serves_only else _HEADINGS[mode], list(group))
    encoding = getattr(stream, "encoding", None) or "utf-8"
    body = [(_encodable(printable(name), encoding), cells, chart) for name, cells, chart in body]
    text = _aligned(body, indent) if body else []
    if len(shown) < len(rows):
        text.append(f"{indent}  and {len(rows) - len(shown):,} more")
    has_glyphs = _encodable(_HEIGHTS, encoding) == _HEIGHTS
    return text if has_glyphs else [line.translate(_IN_ASCII) for line in text]


def at_exit(rows: Sequence[ComponentStats]) -> list[str]:
    return lines(rows, _AT_EXIT, "  ", sys.stderr)


def verdict(rows: Sequence[ComponentStats]) -> str:
    """In a sentence, what failed, or else what takes most of the first pipeline's time."""
    if not rows:
        return "no call has finished."
    if failing := [row for row in rows if row.errors]:
        # An error fails every call around it too, and those take longer.
        worst = max(failing, key=lambda row: (row.errors, not row.is_pipeline, -row.taken))
        return f"{worst.name} failed in {worst.errors:,} of {counted(worst.count, 'call')}."
    whole = rows[0]
    stages = [row for row in rows[1:] if (row.pipeline, row.mode) == (whole.pipeline, whole.mode)]
    if not (whole.is_pipeline and stages):
        return "no call failed."
    shares = [row.share or 0.0 for row in stages]
    if sum(shares) < 0.5:  # Nested stages only make the sum larger.
        return f"no call failed; most of the time of {whole.name} is outside its stages."
    said = f"no call failed; {stages[0].name} takes {percent(shares[0])} of the time of {whole.name}"
    overlaps = sum(shares[:2]) > 1 and len(stages) > 1  # So the first may only be what holds the second.
    return f"{said}, and {stages[1].name} {percent(shares[1])}." if overlaps else f"{said}."


def _of_mode(heading: str, rows: list[ComponentStats]) -> list[Row]:
    """The histograms share one logarithmic axis, whose ends are in the heading."""
    times = [each for row in rows for each in (row.duration, row.first_item) if each.count]
    least, most = min(each.min for each in times), max(each.max for each in times)
    low, high = _time(least), _time(most)
    found: list[Row] = [(heading, _COLUMNS, f"{low} {high.rjust(_CELLS - len(low) - 1)}")]
    named = None
    for row in rows:
        if row.pipeline != named and not row.is_pipeline:  # It is still running, or is of another mode.
            found.append((f"  {row.pipeline}", (), ""))
        named, indent = row.pipeline, "  " if row.is_pipeline else "    "
        share = "" if row.share is None else percent(row.share)
        figures = (f"{row.count:,}", f"{row.errors:,}", *_percentiles(row.duration), share)
        found.append((indent + row.name, figures, _histogram(row.duration, least, most)))
        if (first := row.first_item).count:
            figures = (f"{first.count:,}", "", *_percentiles(first), "")
            found.append((f"{indent}  (first item)", figures, _histogram(first, least, most)))
    return found


def _encodable(text: str, encoding: str) -> str:
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _percentiles(summary: Summary) -> list[str]:
    return [_time(summary.quantile(q)) for q in (0.5, 0.95, 0.99)]


def _time(seconds: float) -> str:
    """Two digits, which is all that the buckets can tell."""
    for unit, size in (("µs", 1e-6), ("ms", 1e-3), ("s", 1)):
        if (amount := seconds / size) < 999.5:
            return f"{amount:.{int(amount < 9.95)}f}{unit}"
    return f"{seconds / 60:.0f}min"


def _histogram(summary: Summary, least: float, most: float) -> str:
    """Only a cell that has no calls is blank."""
    cells, (offset, counts) = [0] * _CELLS, summary.positive
    span = math.log2(most / least) or 1
    for index, count in enumerate(counts, offset):
        middle = min(max(2 ** ((index + 0.5) / 2**summary.scale), summary.min), summary.max)
        cells[min(int(math.log2(middle / least) / span * _CELLS), _CELLS - 1)] += count
    return "".join(_HEIGHTS[round(cell / max(cells) * 7)] if cell else " " for cell in cells)


def _aligned(rows: list[Row], indent: str) -> list[str]:
    widths = [
        max(len(figures[column]) for _, figures, _ in rows if figures) for column in range(len(_COLUMNS))
    ]
    names = [indent + name for name, _, _ in rows]
    room = min(max(map(len, names)), WIDTH - sum(widths) - len(widths) - 2 - _CELLS)
    text = []
    for name, (_, figures, histogram) in zip(names, rows, strict=True):
        if len(name) > room or not figures:  # It gets a line to itself.
            text.append(name if len(name) <= WIDTH else name[: WIDTH - 3] + "...")
            name = ""
        if figures:
            cells = " ".join(cell.rjust(width) for cell, width in zip(figures, widths, strict=True))
            text.append(f"{name.ljust(room)} {cells}  {histogram}".rstrip())
    return text
