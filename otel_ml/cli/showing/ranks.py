"""How the ranks compare: their own work, their waiting, and whether their replicas stayed equal."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple

import numpy as np

from otel_ml._text import counted, duration
from otel_ml.cli import layout
from otel_ml.cli.contents import WAIT, Contents, own_work
from otel_ml.store import fingerprints
from otel_ml.store.layout import host_of

_AT_EACH_END = 3
_WORTH_SAYING = 0.1  # Of a step.


class _Rank(NamedTuple):
    """Medians over its steps, in seconds."""

    worker: str
    steps: int
    own: float
    phases: dict[str, float]


def section(contents: Contents, limit: int | None) -> list[str]:
    workers = [each for each in contents.workers if host_of(each) is None]
    if contents.run.num_workers < 2 or not contents.modes:
        return []
    ranks = [rank for worker in workers if (rank := _measure(contents, worker)) is not None]
    remarks = _replicas(contents)
    if (absent := contents.run.num_workers - len(workers)) > 0:
        remarks.append(f"{absent:,} of {contents.run.num_workers:,} ranks recorded nothing.")
    lines = _table(contents, ranks, limit) if len(ranks) > 1 else ["Ranks"] * bool(remarks)
    return lines + [line for remark in remarks for line in layout.paragraph(remark)]


def _measure(contents: Contents, worker: str) -> _Rank | None:
    table = contents.table(contents.modes[0], worker)
    if not len(table.steps):
        return None
    phases = {name: float(np.median(spent.clip(0))) / 1e9 for name, spent in table.phases.items()}
    return _Rank(worker, len(table.steps), float(np.median(own_work(table))) / 1e9, phases)


def _table(contents: Contents, ranks: list[_Rank], limit: int | None) -> list[str]:
    """The slowest first. Of many, only those at each end, with the middle one between them."""
    ranks = sorted(ranks, key=lambda rank: -rank.own)
    names = {name for rank in ranks for name in rank.phases}
    usual = {
        name: sorted(rank.phases.get(name, 0) for rank in ranks)[(len(ranks) - 1) // 2] for name in names
    }
    rows = [_row(rank, usual) for rank in ranks]
    note = []
    if limit is not None and len(rows) > 2 * _AT_EACH_END + 2:
        own, steps = median(rank.own for rank in ranks), round(median(rank.steps for rank in ranks))
        middle = _row(_Rank(f"median of {len(ranks):,}", steps, own, usual), usual)
        rows = [*rows[:_AT_EACH_END], middle, *rows[-_AT_EACH_END:]]
        note = [f"{layout.INDENT}the slowest and the fastest (--all lists each)"]
    header = [f"Ranks, per {contents.modes[0].name.lower()} step", "steps", "own work", "waiting", ""]
    return layout.table(header, rows, ">>><", spare=(0, 3)) + note


def _row(rank: _Rank, usual: dict[str, float]) -> list[str]:
    extra = {name: time - usual[name] for name, time in rank.phases.items() if name != WAIT}
    phase = max(extra, key=extra.__getitem__)
    stands_out = extra[phase] > _WORTH_SAYING * sum(rank.phases.values())
    return [
        rank.worker,
        f"{rank.steps:,}",
        duration(rank.own),
        duration(rank.phases[WAIT]) if WAIT in rank.phases else "unknown",
        f"{duration(extra[phase])} more in {phase:.20}" if stands_out else "",
    ]


def _replicas(contents: Contents) -> list[str]:
    equal_at: set[int] = set()
    for each in fingerprints.compare(contents.run):
        if not each.differing:
            equal_at.add(each.step)
        elif each.declared or equal_at:
            since = f"; they were equal at step {max(equal_at):,}" if equal_at else ""
            where = f"{layout.first_few(each.odd)} and the rest, in {layout.first_few(each.differing)}"
            return [f"At step {each.step:,} the weights differ between {where}{since}."]
    if not equal_at:
        return []
    return [
        f"Their weights were equal at {counted(len(equal_at), 'step')} compared, up to {max(equal_at):,}."
    ]
