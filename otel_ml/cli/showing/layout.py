"""Lay cells out as a table for a terminal."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Sequence
from typing import TypeVar

from otel_ml._faults import printable

WIDTH = 80
INDENT = "  "
_GAP = "  "
_LEAST_FOR_NAMES = 16

T = TypeVar("T")
Row = Sequence[str]


def table(header: Row, rows: Sequence[Row], align: str) -> list[str]:
    """The first column holds names, under a title. `align` has `<` or `>` for each of the others.

    A name that is too long gets a line to itself. A row of a name and one cell ignores the columns.
    """
    named = [(printable(header[0]), header[1:]), *((INDENT + printable(row[0]), row[1:]) for row in rows)]
    full = [cells for _, cells in named if len(cells) == len(align)]
    widths = [max((len(cells[column]) for cells in full), default=0) for column in range(len(align))]
    room = max(WIDTH - sum(len(_GAP) + width for width in widths), _LEAST_FOR_NAMES)
    name_width = min(max(_width(name) for name, _ in named), room)
    lines = []
    for name, cells in named:
        if len(cells) == len(align):
            cells = [f"{cell:{side}{width}}" for cell, side, width in zip(cells, align, widths, strict=True)]
        if _width(name) > name_width:
            lines.append(name)
            name = ""
        lines.append(_GAP.join([name + " " * (name_width - _width(name)), *cells]).rstrip())
    return list(filter(None, lines))


def paragraph(text: str, indent: str = INDENT) -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, indent, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text))


def cut(items: Sequence[T], limit: int | None) -> tuple[Sequence[T], list[str]]:
    """The items to show, and the line that owns up to the rest. A note in place of one item saves nothing."""
    if limit is None or len(items) <= limit + 1:
        return items, []
    return items[:limit], [f"{INDENT}and {len(items) - limit:,} more (--all lists them)"]


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)
