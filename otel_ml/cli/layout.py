"""Tables, paragraphs and lists for a terminal. Whatever text they are given is escaped."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TypeVar

from otel_ml._faults import printable
from otel_ml.cli import terminal

INDENT = "  "
_GAP = "  "
_LEAST_FOR_NAMES = 16
_MOST_NAMES = 3

T = TypeVar("T")
Row = Sequence[str]


def table(header: Row, rows: Sequence[Row], align: str, spare: Sequence[int] = ()) -> list[str]:
    """The first column holds names, under a title. `align` has `<` or `>` for each of the others.

    A name that is too long gets a line to itself. A row of a name and one cell ignores the columns.
    A narrow terminal does without the `spare` columns, counted as in `align`, as far as it must.
    """
    names = [printable(header[0]), *(INDENT + printable(row[0]) for row in rows)]
    body = [[*map(printable, row[1:])] for row in (header, *rows)]
    full = [cells for cells in body if len(cells) == len(align)]
    widths = {at: max((_width(cells[at]) for cells in full), default=0) for at in range(len(align))}
    wanted = max(map(_width, names))
    for at in spare if terminal.width() < terminal.WIDEST else ():
        if _room_beside(widths) < min(wanted, _LEAST_FOR_NAMES):
            del widths[at]
    name_width = min(wanted, max(_room_beside(widths), _LEAST_FOR_NAMES))
    lines = []
    for name, cells in zip(names, body, strict=True):
        if len(cells) == len(align):
            cells = [_padded(cells[at], align[at], width) for at, width in widths.items()]
        if _width(name) > name_width:
            lines.append(name)
            name = ""
        lines.append(_GAP.join([_padded(name, "<", name_width), *cells]).rstrip())
    return list(filter(None, lines))


def paragraph(text: str, indent: str = INDENT) -> list[str]:
    wrapper = textwrap.TextWrapper(
        terminal.width(), indent, indent, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(printable(text))


def cut(items: Sequence[T], limit: int | None) -> tuple[Sequence[T], list[str]]:
    """The items to show, and the line that owns up to the rest. A note in place of one item saves nothing."""
    if limit is None or len(items) <= limit + 1:
        return items, []
    return items[:limit], [f"{INDENT}and {len(items) - limit:,} more (--all lists them)"]


def first_few(names: Sequence[str]) -> str:
    """`a, b, c and 4 more`."""
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _room_beside(widths: Mapping[int, int]) -> int:
    return terminal.width() - sum(len(_GAP) + width for width in widths.values())


def _padded(text: str, side: str, width: int) -> str:
    padding = " " * (width - _width(text))
    return text + padding if side == "<" else padding + text


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)
