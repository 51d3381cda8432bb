"""Components' statistics with no backend."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from otel_ml.recording import active
from otel_ml.recording.components.ledger import Ledger

if TYPE_CHECKING:
    from otel_ml.store.components import ComponentStats
    from otel_ml.tensors import Summary

__all__ = ["print_stats", "stats"]


def stats(pipeline: str | None = None) -> dict[str, dict[str, Any]]:
    """This process's components by name, as `otel-ml show --json` gives them. Times are in seconds.

    They are those of the run so far, or after its end, of the whole run. `pipeline` picks one by its name.
    """
    return by_name(_rows(pipeline))


def print_stats(pipeline: str | None = None, file: TextIO | None = None) -> None:
    """Print `stats` as a table with histograms, to standard output unless `file` is given."""
    from otel_ml.recording.components import table

    advice = "" if active.run is not None else ": recording is off until otel_ml.init()"
    file = file or sys.stdout
    lines = table.lines(_rows(pipeline), stream=file) or [f"No component has been timed{advice}."]
    print("\n".join(lines), file=file, flush=True)


def by_name(rows: Sequence[ComponentStats]) -> dict[str, dict[str, Any]]:
    """A name's figures are of its first mode, which is inference if it has any. `parts` holds them all."""
    groups: dict[str, list[ComponentStats]] = {}
    for row in rows:
        groups.setdefault(row.name, []).append(row)
    wholes = {(row.pipeline, row.mode): row.taken for row in rows if row.is_pipeline}
    return {name: _of_name(group, wholes) for name, group in groups.items()}


def _rows(pipeline: str | None) -> list[ComponentStats]:
    rows = Ledger.last_stats if (run := active.run) is None else run.components.stats()
    return [row for row in rows if pipeline in (None, row.pipeline)]


def _of_name(rows: list[ComponentStats], wholes: dict[tuple[str, str], float]) -> dict[str, Any]:
    from otel_ml.store.components import together

    if len(rows) == 1:
        return _figures(rows[0])
    leading = [row for row in rows if row.mode == rows[0].mode]
    figures = _figures(joined := together(leading))
    if len(leading) > 1:
        totals = [wholes.get((row.pipeline, row.mode), 0) for row in leading]
        figures |= {"pipeline": None, "share": joined.taken / sum(totals) if all(totals) else None}
    return {**figures, "parts": [_figures(row) for row in rows]}


def _figures(row: ComponentStats) -> dict[str, Any]:
    offset, counts = row.duration.positive
    step = 2.0**-row.duration.scale
    return {
        "count": row.count,
        "errors": row.errors,
        "duration": _times(row.duration),
        **({"first_item": _times(row.first_item)} if row.first_item.count else {}),
        "share": row.share,
        "pipeline": row.pipeline,
        "mode": row.mode,
        "histogram": {
            f"{2 ** (index * step):.3g}": count for index, count in enumerate(counts, offset + 1) if count
        },
    }


def _times(summary: Summary) -> dict[str, float]:
    percentiles = {f"p{rank}": summary.quantile(rank / 100) for rank in (50, 95, 99)}
    return {"sum": summary.mean * summary.count, **percentiles, "max": summary.max}
