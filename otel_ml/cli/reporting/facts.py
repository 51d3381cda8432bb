"""What a run was: its state, its headline figures, and its settings."""

from __future__ import annotations

import time
from collections.abc import Sequence

from otel_ml._text import counted, duration, number
from otel_ml.cli import figures, hyperparameters
from otel_ml.cli.contents import Contents
from otel_ml.cli.reporting import markup, steps
from otel_ml.cli.reporting.markup import Html, Section, tag
from otel_ml.cli.reporting.scalars import LOSS, Charts
from otel_ml.store.components import ComponentStats

_MOST_SETTINGS, _LONGEST_VALUE = 500, 400


def state(contents: Contents) -> str:
    facts = ["Finished" if contents.finished else "Still running, or stopped abruptly"]
    if len(contents.workers) > 1:
        facts.append(counted(len(contents.workers), "worker"))
    if len(attempts := contents.run.attempts()) > 1:
        facts.append(f"attempt {contents.run.attempt} of {attempts[-1]}")
    for mode in contents.modes[:1]:
        for start in contents.table(mode).starts[:1]:
            facts.append(time.strftime("began %Y-%m-%d %H:%M UTC", time.gmtime(start / 1e9)))
    return " · ".join(facts)


def tiles(contents: Contents, charts: Charts, components: Sequence[ComponentStats]) -> Html | None:
    shown: list[tuple[str, str]] = []
    for mode in contents.modes[:1]:
        timing = figures.of_mode(contents, mode)
        shown.append((f"{steps.along(mode)}s", f"{timing.steps:,}"))
        if timing.duration:
            shown += [
                ("in all", duration(timing.duration["sum"])),
                ("median step", duration(timing.duration["p50"])),
            ]
    losses = [curve for (name, _), curves in charts.items() if name == LOSS for curve in curves]
    shown += [
        (f"last {each.name} loss".replace("global ", ""), number(each.values[-1])) for each in losses[:2]
    ]
    if not contents.modes and components:
        pipeline = components[0]
        shown += [("calls", f"{pipeline.count:,}"), ("errors", f"{pipeline.errors:,}")]
        shown += [("median call", duration(pipeline.p50)), ("p99", duration(pipeline.p99))]
    cells = [
        tag(
            "div.tile",
            tag("span.note", label),
            tag("b.alarm" if value.endswith(("NaN", "Inf")) else "b", value),
        )
        for label, value in shown
    ]
    return tag("div.tiles", cells) if cells else None


def settings(contents: Contents) -> Section | None:
    values = [*hyperparameters.flattened(contents.run.hyperparameters).items()]
    rows = [[name, hyperparameters.spelled(value, _LONGEST_VALUE)] for name, value in values[:_MOST_SETTINGS]]
    more = markup.note(f"And {len(values) - len(rows):,} more.") if len(values) > len(rows) else None
    table = markup.table(["Name", "Value"], rows, "words")
    return Section("hyperparameters", "Hyperparameters", [table, more]) if rows else None
