"""What a run was: its state, its headline figures, what befell it, and its settings."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from otel_ml._text import counted, duration, number
from otel_ml.cli import hyperparameters
from otel_ml.cli.contents import Contents
from otel_ml.cli.reporting import markup, steps
from otel_ml.cli.reporting.markup import Html, Section, tag
from otel_ml.cli.reporting.scalars import LOSS, Charts
from otel_ml.cli.showing import figures
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.finding import Finding
from otel_ml.store import incidents
from otel_ml.store.components import ComponentStats

_MOST_MISHAPS, _MOST_SETTINGS, _LONGEST_VALUE = 8, 500, 400
_MOST_WORKERS, _MOST_FILES = 4, 3
_MEMORY_POINTS = 400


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
    cells = [tag("div.tile", tag("span.note", label), tag("b", value)) for label, value in shown]
    return tag("div.tiles", cells) if cells else None


def mishaps(contents: Contents, is_empty: bool) -> list[str]:
    """How processes ended and what was lost, a sentence each. Damage is known once all has been read."""
    said = [sentence for worker in contents.workers for sentence in _mishaps_of(contents, worker)]
    said[_MOST_MISHAPS:] = [f"And {len(said) - _MOST_MISHAPS:,} more like these."] * (
        len(said) > _MOST_MISHAPS
    )
    if is_empty:
        said.insert(0, "Nothing was recorded." if contents.finished else "Nothing is recorded yet.")
    if damaged := contents.run.damaged_files():
        names = ", ".join(damaged[:_MOST_FILES] + ["..."] * (len(damaged) > _MOST_FILES))
        said.append(f"Of {counted(len(damaged), 'damaged file')}, only what is whole was read: {names}")
    return said


def _mishaps_of(contents: Contents, worker: str) -> Iterator[str]:
    last = {note.kind: note for note in contents.run.notes(None, worker)}
    who = worker if len(contents.workers) > 1 else "The run"
    if (failure := last.get("failure")) and not failure.data.get("handled"):
        yield f"{who} ended with {incidents.describe_failure(failure)}"
    if (dropped := last.get("dropped")) and (phrases := incidents.describe_dropped(dropped.data)):
        yield f"{who} lost telemetry: {'; '.join(phrases)}."


def memory(contents: Contents, findings: Sequence[Finding]) -> Section | None:
    """Over the steps of the first mode, where there are any: a leak grows by the step."""
    mode = next(iter(contents.modes), ModeKeys.GLOBAL)
    curves = []
    blamed = {finding.worker for finding in findings if finding.rule == "memory_growth"}
    for worker in sorted(contents.workers, key=lambda worker: worker not in blamed)[:_MOST_WORKERS]:
        sizes: dict[str, dict[int, float]] = {}
        for note in contents.run.notes("memory", worker):
            if note.mode == mode.name.lower() and note.step is not None:
                for name, size in _bytes_held(note.data):
                    sizes.setdefault(name, {})[note.step] = size / 1e6
        for name, points in sizes.items():
            if len(points) > 2:
                label = f"{worker} {name}" if len(contents.workers) > 1 else name
                curves.append(
                    steps.curve(label, np.array([*points]), np.array([*points.values()]), _MEMORY_POINTS)
                )
    if not curves:
        return None
    own = [finding for finding in findings if finding.rule == "memory_growth"]
    chart = steps.lines("In use" if len(curves) > 1 else "Resident", curves, mode, own, unit=" MB")
    return Section("memory", "Memory", tag("div.grid.small", chart))


def _bytes_held(data: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    yield "resident", incidents.number(data, "resident")
    devices = data.get("accelerators")
    for device, held in devices.items() if isinstance(devices, dict) else ():
        if isinstance(held, dict):
            yield device, incidents.number(held, "allocated")


def settings(contents: Contents) -> Section | None:
    values = [*hyperparameters.flattened(contents.run.hyperparameters).items()]
    rows = [[name, hyperparameters.spelled(value, _LONGEST_VALUE)] for name, value in values[:_MOST_SETTINGS]]
    more = markup.note(f"And {len(values) - len(rows):,} more.") if len(values) > len(rows) else None
    table = markup.table(["Name", "Value"], rows, "words")
    return Section("hyperparameters", "Hyperparameters", [table, more]) if rows else None
