"""Each pipeline, and its stages."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from otel_ml._text import counted, duration
from otel_ml.cli.reporting import markup, timing
from otel_ml.cli.reporting.markup import Content, Html, Section, tag
from otel_ml.diagnosis.finding import Finding
from otel_ml.store.components import ComponentStats

_MOST_ROWS, _MOST_DRAWN = 1000, 24
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 1)


def section(rows: Sequence[ComponentStats], findings: Sequence[Finding]) -> Section | None:
    if not rows:
        return None
    blamed = {finding.subject for finding in findings}
    several_modes = len({row.mode for row in rows}) > 1
    streams = any(row.first_item.count for row in rows)

    def label(row: ComponentStats) -> str:
        return f"{row.name} ({row.mode})" if several_modes and row.is_pipeline else row.name

    def cells(row: ComponentStats) -> list[Content]:
        kind = ("b" if row.is_pipeline else "span.stage") + ".alarm" * (row.name in blamed)
        return [
            tag(kind, label(row)),
            None if row.share is None or row.is_pipeline else timing.share_bar(row.share),
            f"{row.count:,}",
            tag("span.alarm", f"{row.errors:,}") if row.errors else "0",
            *map(duration, (row.p50, row.p95, row.p99, row.max, row.sum)),
            *[duration(row.first_item.quantile(0.5)) if row.first_item.count else ""] * streams,
        ]

    header = ["Component", "of its pipeline", "calls", "errors", "median", "p95", "p99", "slowest", "total"]
    table = markup.table(header + ["first item"] * streams, map(cells, rows[:_MOST_ROWS]))
    left_out = len(rows) - _MOST_ROWS
    why = (
        markup.note(f"Not shown, for lack of room: {counted(left_out, 'component')}.")
        if left_out > 0
        else None
    )
    drawn = rows[:_MOST_DRAWN]
    return Section("components", "Components", [table, why, _spreads(drawn, [*map(label, drawn)])])


def _spreads(rows: Sequence[ComponentStats], labels: list[str]) -> Html:
    unit, size = timing.unit_for(1e9 * float(np.median([row.p50 for row in rows])))
    return markup.chart(
        "spreads",
        "Time of a call",
        "The box holds the middle half and the whiskers 5% to 95%, on a logarithmic scale",
        names=labels,
        quantiles=[[row.duration.quantile(q) * 1e9 / size for q in _QUANTILES] for row in rows],
        unit=unit,
    )
