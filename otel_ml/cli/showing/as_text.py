"""A run's overview for people."""

from __future__ import annotations

import numpy as np

from otel_ml._faults import printable
from otel_ml._text import duration, number, percent
from otel_ml.cli import figures, layout
from otel_ml.cli.bins import Floats
from otel_ml.cli.contents import OTHER, Contents, natural_order
from otel_ml.cli.showing import charts, components, incidents, non_finite, ranks, tensor_tables
from otel_ml.collections import ModeKeys
from otel_ml.store.table import Series

_LONGEST_LIST = 12
_BAR_WIDTH = 30
_SPARKLINE_WIDTH = 24
_SAMPLED = "Tensors were checked for NaN at a sample of their steps (--all checks each)."

Scalars = dict[tuple[str, ModeKeys], Series]


def render(contents: Contents, everything: bool = False) -> str:
    limit = None if everything else _LONGEST_LIST
    timings = {mode: figures.of_mode(contents, mode) for mode in contents.modes}
    scalars = _scalars(contents)
    not_finite, sampled = non_finite.section(contents, scalars, limit)
    body = [
        *incidents.sections(contents, limit),
        not_finite,
        _steps(contents, timings),
        *(_time(mode, timing, limit) for mode, timing in timings.items()),
        ranks.section(contents, limit),
        components.section(contents, limit),
        _scalar_table(scalars, limit),
        *tensor_tables.sections(contents, limit),
        layout.paragraph(_SAMPLED, indent="") if sampled else [],
    ]
    if not any(body):
        body = [["Nothing was recorded." if contents.finished else "Nothing is recorded yet."]]
    sections = [_heading(contents), *body, [f"Saved in {printable(contents.run.path)}"]]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _heading(contents: Contents) -> list[str]:
    facts = ["finished" if contents.finished else "still running, or stopped abruptly"]
    if len(contents.workers) > 1:
        facts.append(f"{len(contents.workers)} workers (figures are one worker's)")
    if len(attempts := contents.run.attempts()) > 1:
        facts.append(f"attempt {contents.run.attempt} of {attempts[-1]}")
    return layout.paragraph(f"Run {contents.run.run_id}: {', '.join(facts)}", indent="")


def _steps(contents: Contents, timings: dict[ModeKeys, figures.Timing]) -> list[str]:
    rows, notes = [], []
    for mode, timing in timings.items():
        name = mode.name.lower()
        if timing.duration:
            rows.append([name, f"{timing.steps:,}", *map(duration, timing.duration.values())])
        elif saved := contents.saved_steps(mode):
            span = f"{saved[0]:,} to {saved[-1]:,}" if len(saved) > 1 else f"step {saved[0]:,}"
            rows.append([name, f"{len(saved):,} saved ({span}), not timed"])
        for phrase in figures.flagged(contents.table(mode), f"{name} step"):
            notes += layout.paragraph(phrase)
    timed = any(timing.duration for timing in timings.values())
    header = ["Steps", "count", "total", "median", "p95", "p99", "slowest"] if timed else ["Steps"]
    return layout.table(header, rows, ">>>>>>", spare=(4, 3, 5)) + notes if rows else []


def _time(mode: ModeKeys, timing: figures.Timing, limit: int | None) -> list[str]:
    total = timing.duration.get("sum")
    if len(timing.phases) < 2 or not total:
        return []
    largest, note = layout.cut(sorted(timing.phases, key=lambda name: -timing.phases[name]), limit)
    rows = [
        [name, duration(time), duration(time / timing.steps), percent(time / total), _bar(time / total)]
        for name, time in timing.phases.items()
        if name in largest and (time or name != OTHER)
    ]
    header = [f"Where {mode.name.lower()} time went", "total", "per step", "", ""]
    return layout.table(header, rows, ">>><", spare=(3, 1)) + note


def _bar(share: float) -> str:
    return charts.bar(share, _BAR_WIDTH)


def _scalars(contents: Contents) -> Scalars:
    """The loss first. smdebug has it under its module's name too, which is left out."""
    found: Scalars = {}
    for mode in contents.modes:
        series = dict(contents.scalars(mode))
        for name in contents.collections.get("losses", ()):
            if name != "loss" and {name, "loss"} <= series.keys() and _same(series[name], series["loss"]):
                del series[name]
        found.update({(name, mode): each for name, each in series.items()})
    return dict(sorted(found.items(), key=lambda item: (item[0][0] != "loss", natural_order(item[0][0]))))


def _same(one: Series, other: Series) -> bool:
    return np.array_equal(one[0], other[0]) and np.array_equal(one[1], other[1], equal_nan=True)


def _scalar_table(scalars: Scalars, limit: int | None) -> list[str]:
    """Those that moved come first, so that a cut takes the constants."""
    first_mode = min((mode for _, mode in scalars), key=lambda mode: mode.value, default=None)
    series = [
        (name if mode is first_mode else f"{name} ({mode.name.lower()})", values)
        for (name, mode), (_, values) in scalars.items()
    ]
    shown, note = layout.cut(sorted(series, key=lambda item: _is_constant(item[1])), limit)
    rows = [[label, *_scalar_cells(values)] for label, values in shown]
    header = ["Scalars", "first", "", "last", "min", "max"]
    return layout.table(header, rows, "><>>>", spare=(4, 3, 1)) + note if rows else []


def _is_constant(values: Floats) -> bool:
    return bool((values == values[0]).all())


def _scalar_cells(values: Floats) -> list[str]:
    if _is_constant(values):
        return [number(values[0]), "throughout" if len(values) > 1 else "once", "", "", ""]
    first, last, least, most = (
        number(figures.of_scalar(values)[key]) for key in ("first", "last", "min", "max")
    )
    return [first, charts.sparkline(values, _SPARKLINE_WIDTH), last, least, most]
