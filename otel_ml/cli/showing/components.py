"""A run's components, with all its workers together."""

from __future__ import annotations

from typing import Any

from otel_ml.cli.contents import Contents
from otel_ml.cli.layout import INDENT
from otel_ml.recording.components import statistics, table
from otel_ml.store import components


def section(contents: Contents, limit: int | None) -> list[str]:
    rows = components.read(contents.run)
    lines = table.lines(rows, limit and 2 * limit)
    if lines != table.lines(rows):
        lines[-1] += " (--all lists them)"
    return lines + [f"{INDENT}These are the calls of all workers."] * bool(rows and contents.workers[1:])


def as_json(contents: Contents) -> dict[str, dict[str, Any]]:
    return statistics.by_name(components.read(contents.run))
