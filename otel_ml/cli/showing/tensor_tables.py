"""A table of statistics for each collection."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from otel_ml._faults import printable
from otel_ml._text import number
from otel_ml.cli import layout
from otel_ml.cli.contents import Contents
from otel_ml.cli.showing import charts
from otel_ml.cli.thinning import evenly
from otel_ml.collections import CollectionKeys, ModeKeys
from otel_ml.collections.keys import BUILT_IN

_DISTRIBUTION_WIDTH = 12
_TREND_WIDTH = 8
# The trend reads this many steps of each tensor at most, since a summary may have to be made from its values.
_TREND_STEPS = 64
_ROOM_FOR_NAMES = 16
_HEADER = ("mean", "std", "min", "distribution", "max", "l2 trend")
_TITLES = {
    **{name: name.replace("_", " ").capitalize() for name in BUILT_IN},
    CollectionKeys.DEFAULT: "Tensors",
    CollectionKeys.ALL: "Other tensors",
}
_TELLING_REDUCTIONS = ("l2", "abs_mean", "mean", "std", "abs_max", "max", "min")


def sections(contents: Contents, limit: int | None) -> Iterator[list[str]]:
    for collection, names in contents.tensors.items():
        shown, note = layout.cut(names, limit)
        histories = {name: history for name in shown if (history := _history(contents, name))}
        if not histories:
            continue
        mode, step = min(
            ((mode, steps[-1]) for mode, steps in histories.values()), key=_earliest_mode_latest_step
        )
        prefix = _common_prefix(list(histories))
        rows = []
        for name, (own_mode, steps) in histories.items():
            when = "" if (own_mode, steps[-1]) == (mode, step) else f" ({_step(own_mode, steps[-1])})"
            rows.append([name.removeprefix(prefix) + when, *_cells(contents, name, own_mode, steps)])
        title = f"{_TITLES.get(collection, collection)} at {_step(mode, step)}"
        header = [layout.INDENT + f"{prefix}*" * bool(prefix), *_HEADER]
        has_statistics = any(len(row) == len(header) for row in rows)
        yield [
            printable(title),
            *layout.table(header if has_statistics else header[:1], rows, ">>><<<", spare=(5, 3, 2, 4)),
            *note,
        ]


def _history(contents: Contents, name: str) -> tuple[ModeKeys, list[int]] | None:
    """The first mode that has the tensor, and its steps there."""
    return next(
        ((mode, steps) for mode in contents.modes if (steps := contents.tensor_steps(name, mode))), None
    )


def _earliest_mode_latest_step(place: tuple[ModeKeys, int]) -> tuple[int, int]:
    return place[0].value, -place[1]


def _step(mode: ModeKeys, step: int) -> str:
    return (
        f"step {step:,}"
        if mode in (ModeKeys.TRAIN, ModeKeys.GLOBAL)
        else f"{mode.name.lower()} step {step:,}"
    )


def _common_prefix(names: list[str]) -> str:
    """What all the names start with, in whole words, if they are too long with it."""
    if max(map(len, names)) <= _ROOM_FOR_NAMES:
        return ""
    starts = (names[0][: match.end()] for match in re.finditer(r"[/._]", names[0]))
    prefixes = [start for start in starts if all(name.startswith(start) and name != start for name in names)]
    enough = (prefix for prefix in prefixes if max(map(len, names)) - len(prefix) <= _ROOM_FOR_NAMES)
    return next(enough, prefixes[-1] if prefixes else "")


def _cells(contents: Contents, name: str, mode: ModeKeys, steps: list[int]) -> list[str]:
    dear = contents.remote or contents.reads(name) > 1
    last, sampled = steps[-1], evenly(steps, _TREND_WIDTH if dear else _TREND_STEPS)
    if summary := contents.summary(name, last, mode):
        summaries = filter(None, (contents.summary(name, step, mode) for step in sampled))
        trend = _trend([math.nan if each.nan_count or each.inf_count else each.l2 for each in summaries])
        if not (summary.count or summary.nan_count or summary.inf_count):
            return ["empty"]
        mean, std, least, most = map(number, (summary.mean, summary.std, summary.min, summary.max))
        return [mean, std, least, charts.distribution(summary, _DISTRIBUTION_WIDTH), most, trend]
    if reductions := contents.reductions(name, last, mode):
        first, *others = sorted(reductions, key=lambda op: (*_TELLING_REDUCTIONS, op).index(op))[:3]
        history = (contents.reductions(name, step, mode).get(first) for step in sampled)
        trend = _trend([value for value in history if value is not None])
        parts = [f"{first} {number(reductions[first])} {trend}".rstrip()]
        return [", ".join(parts + [f"{op} {number(reductions[op])}" for op in others])]
    shape = contents.shape(name, last, mode)
    return ["unreadable" if shape is None else f"shape {list(shape)}"]


def _trend(sizes: list[float]) -> str:
    """From zero, so that a norm which hardly moved looks it."""
    return charts.sparkline(np.array(sizes), _TREND_WIDTH, from_zero=True) if len(sizes) > 1 else ""
