"""HTML in which a plain string is always text, so that no name from a run can become markup."""

from __future__ import annotations

import base64
import html
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from otel_ml._faults import printable

_IN_SCRIPT = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})


class Html(str):
    """Markup of our own."""


Content: TypeAlias = "str | Iterable[Content] | None"


class Section(NamedTuple):
    anchor: str
    title: str
    content: Content


def join(*content: Content) -> Html:
    return Html("".join(map(_render, content)))


def tag(name: str, *content: Content, **attributes: str) -> Html:
    """`tag("p.note", ...)` is `<p class="note">`, and `data_kind=` is `data-kind=`."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    pairs = "".join(f' {key.replace("_", "-")}="{_text(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{pairs}>{join(*content)}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[Content]], kind: str = "figures") -> Html:
    """The first column names the rows. In a table of `figures`, the others are aligned as numbers."""
    head = tag("thead", tag("tr", (tag("th", title, scope="col") for title in header)))
    body = (
        tag("tr", tag("th", name, scope="row"), (tag("td", cell) for cell in cells)) for name, *cells in rows
    )
    return tag("div.scroll", tag(f"table.{kind}", head, tag("tbody", body)))


def folded(title: str, *content: Content) -> Html:
    return tag("details", tag("summary", title), *content)


def note(*content: Content) -> Html:
    return tag("p.note", *content)


def chart(kind: str, title: str, caption: str = "", **data: object) -> Html:
    """A figure for the script's function `kind` to draw. Arrays travel as bytes, which keeps their NaNs."""
    numbers = json.dumps(_plain(data), separators=(",", ":"), allow_nan=False).translate(_IN_SCRIPT)
    return tag(
        "figure",
        tag("figcaption", tag("h3", title), tag("span.note", caption)),
        tag("script", Html(numbers), type="application/json"),
        data_chart=kind,
    )


def _render(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else _text(content)
    return "" if content is None else join(*content)


def _text(text: str) -> str:
    return html.escape(printable(text))


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "i":
            return value.tolist()
        data = value.astype(value.dtype.newbyteorder("<")).tobytes()
        return {"dtype": value.dtype.name, "base64": base64.b64encode(data).decode()}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return printable(value) if isinstance(value, str) else value
