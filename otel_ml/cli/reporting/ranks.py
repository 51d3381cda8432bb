"""The workers side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from otel_ml._text import duration, number
from otel_ml.cli.contents import WAIT, Contents, own_work
from otel_ml.cli.reporting import markup, steps, timing
from otel_ml.cli.reporting.markup import Content, Html, Section, tag
from otel_ml.cli.reporting.scalars import LOSS
from otel_ml.cli.reporting.steps import Curve
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.finding import Finding

_MOST_CURVES = 8
_POINTS = 400


class _Rank(NamedTuple):
    worker: str
    steps: int
    step: float  # Times are means, in nanoseconds.
    phases: dict[str, float]
    own_work: Curve | None
    loss: Curve | None

    @property
    def busy(self) -> float:
        return self.step - self.phases.get(WAIT, 0)


def section(contents: Contents, findings: Sequence[Finding]) -> Section | None:
    if len(contents.workers) < 2:
        return None
    for mode in contents.modes:
        ranks = [rank for worker in contents.workers if (rank := _read(contents, mode, worker))]
        if len(ranks) > 1:
            blamed = {finding.subject for finding in findings}
            charts = tag("div.grid", _curves(ranks, mode, blamed, findings))
            return Section("ranks", "Ranks", [_table(ranks, mode, blamed), _bars(ranks), charts])
    return None


def _read(contents: Contents, mode: ModeKeys, worker: str) -> _Rank | None:
    table, losses = contents.table(mode, worker), contents.run.scalars(LOSS, mode, worker)
    loss = steps.curve(worker, *losses, _POINTS) if len(losses[0]) else None
    if not len(table.steps):
        return _Rank(worker, int(losses[0][-1]) + 1, 0, {}, None, loss) if loss else None
    phases = {name: float(spent.clip(0).mean()) for name, spent in table.phases.items()}
    work = steps.curve(worker, table.steps, own_work(table).astype(float), _POINTS)
    return _Rank(worker, len(table.steps), float(table.durations.mean()), phases, work, loss)


def _phases(ranks: list[_Rank]) -> list[str]:
    """Waiting comes last, so that the rank which the others wait for stands out."""
    names = sorted(
        dict.fromkeys(name for rank in ranks for name in rank.phases), key=lambda name: name == WAIT
    )
    return timing.largest({name: sum(rank.phases.get(name, 0) for rank in ranks) for name in names})


def _table(ranks: list[_Rank], mode: ModeKeys, blamed: set[str]) -> Html:
    phases = _phases(ranks)

    def row(rank: _Rank) -> list[Content]:
        times = [rank.step, *map(rank.phases.get, phases)] if phases else []
        return [
            tag("span.alarm", rank.worker) if rank.worker in blamed else rank.worker,
            f"{rank.steps:,}",
            *("" if time is None else duration(time / 1e9) for time in times),
            number(rank.loss.values[-1]) if rank.loss else "",
        ]

    header = ["Worker", f"{steps.along(mode)}s", *(["mean step", *phases] if phases else []), "last loss"]
    return markup.table(header, map(row, ranks))


def _bars(ranks: list[_Rank]) -> Html | None:
    unit, size = timing.unit_for(max(rank.step for rank in ranks))
    phases = [(name, [rank.phases.get(name, 0) / size for rank in ranks]) for name in _phases(ranks)]
    names = [rank.worker for rank in ranks]
    return (
        markup.chart("bars", "The mean step", names=names, phases=timing.shaded(phases), unit=unit)
        if phases
        else None
    )


def _curves(ranks: list[_Rank], mode: ModeKeys, blamed: set[str], findings: Sequence[Finding]) -> list[Html]:
    telling = sorted(ranks, key=lambda rank: (rank.worker not in blamed, -rank.busy))[:_MOST_CURVES]
    workers = {rank.worker for rank in telling}
    shown = [rank for rank in ranks if rank.worker in workers]
    caption = f"The {len(shown)} busiest of {len(ranks):,} workers" if len(shown) < len(ranks) else ""
    unit, size = timing.unit_for(max(rank.step for rank in ranks))
    charts = []
    if work := [rank.own_work.scaled(1 / size) for rank in shown if rank.own_work]:
        title = "Step time without waiting" if any(WAIT in rank.phases for rank in ranks) else "Step time"
        charts.append(steps.lines(title, work, mode, findings, caption, unit))
    if losses := [rank.loss for rank in shown if rank.loss]:
        charts.append(steps.lines("Loss", losses, mode, findings, caption))
    return charts
