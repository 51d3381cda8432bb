"""Where the time of each mode's steps went."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from otel_ml._text import counted, duration, percent
from otel_ml.cli import figures, thinning
from otel_ml.cli.contents import OTHER, Contents
from otel_ml.cli.reporting import markup, steps
from otel_ml.cli.reporting.markup import Content, Html, Section, tag
from otel_ml.diagnosis.finding import Finding
from otel_ml.store.table import StepBlock

_SHADES = ("forward", "data", "backward", "optimizer", "wait", "checkpoint")  # As the script's colours.
_MOST_PHASES = 10
_FEWEST_POINTS, _MOST_POINTS, _STEPS_PER_POINT = 40, 120, 8


def section(contents: Contents, findings: Sequence[Finding]) -> Section | None:
    content: list[Content] = []
    for mode in contents.modes:
        table = contents.table(mode)
        if not len(table.steps):
            continue
        parts = [
            _table(table),
            tag("div.grid", _stack(table, findings), _durations(table, findings)),
            _flagged(table),
        ]
        total = duration(table.durations.sum(dtype=float) / 1e9)
        title = f"{counted(len(table.steps), steps.along(mode))}, {total}"
        content.append(markup.folded(title, parts) if content else parts)
    if content and len(contents.workers) > 1:
        content.append(markup.note("These are the times of the first worker that has any."))
    return Section("time", "Time by phase", content) if content else None


def unit_for(nanoseconds: float) -> tuple[str, float]:
    """A unit for times of about that length, and its nanoseconds."""
    return (" s", 1e9) if nanoseconds >= 1e9 else (" ms", 1e6) if nanoseconds >= 1e5 else (" µs", 1e3)


def shaded(phases: Iterable[tuple[str, object]]) -> list[dict[str, object]]:
    """A phase has the same colour in every chart. `other` has none, and is grey."""
    shades = [*_SHADES]
    found = []
    for name, values in phases:
        if name not in (*shades, OTHER):
            shades.append(name)
        found.append({"name": name, "values": values, "shade": None if name == OTHER else shades.index(name)})
    return found


def largest(totals: dict[str, float]) -> list[str]:
    """The phases that there is room for, in their own order."""
    kept = sorted(totals, key=lambda name: -totals[name])[:_MOST_PHASES]
    return [name for name in totals if name in kept and totals[name] > 0]


def share_bar(share: float) -> Html:
    return markup.join(percent(share), tag("span.share", style=f"--share: {share:.1%}"))


def _table(table: StepBlock) -> Html:
    whole = table.durations.sum(dtype=float) or 1
    rows = []
    for name, spent in (*table.phases.items(), (None, table.durations)):
        measured = spent[spent >= 0] / 1e9
        if measured.any():
            times = measured.sum(), *np.percentile(measured, [50, 95]), measured.max()
            share = None if name is None else share_bar(measured.sum() * 1e9 / whole)
            rows.append([tag("b", "whole step") if name is None else name, share, *map(duration, times)])
    title = counted(len(table.steps), steps.along(table.mode))
    return markup.table([title, "share", "total", "median", "p95", "slowest"], rows)


def _stack(table: StepBlock, findings: Sequence[Finding]) -> Html | None:
    names = largest({name: spent.clip(0).sum(dtype=float) for name, spent in table.phases.items()})
    if len(names) < 2 or len(table.steps) < 2:
        return None
    count = len(table.steps)
    parts = thinning.stretches(count, min(max(count // _STEPS_PER_POINT, _FEWEST_POINTS), _MOST_POINTS))
    unit, size = unit_for(float(np.median(table.durations)))
    means = {
        name: np.array([table.phases[name][part].clip(0).mean() for part in parts]) / size for name in names
    }
    totals = np.sum([*means.values()], axis=0)
    return markup.chart(
        "stack",
        "Phases",
        "Means of neighbouring steps" if len(parts) < count else "",
        steps=thinning.middles(table.steps, parts),
        phases=shaded(means.items()),
        along=steps.along(table.mode),
        unit=unit,
        # A first step that compiles would flatten all the others. The chart beside this one has it.
        top=float(min(1.1 * totals.max(), 2 * np.sort(totals)[int(0.9 * (len(totals) - 1))])),
        marks=steps.marks(findings, table.mode),
    )


def _durations(table: StepBlock, findings: Sequence[Finding]) -> Html:
    unit, size = unit_for(float(np.median(table.durations)))
    curve = steps.curve("step", table.steps, table.durations / size)
    return steps.lines("Step time", [curve], table.mode, findings, unit=unit)


def _flagged(table: StepBlock) -> Html | None:
    said = [f"{phrase}." for phrase in figures.flagged(table, "step")]
    return markup.note(" ".join(said)) if said else None
