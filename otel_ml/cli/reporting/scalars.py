"""The loss, and the other scalars."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from otel_ml._text import counted
from otel_ml.cli.bins import Floats
from otel_ml.cli.contents import Contents, natural_order
from otel_ml.cli.reporting import markup, steps
from otel_ml.cli.reporting.markup import Section, tag
from otel_ml.cli.reporting.steps import Curve
from otel_ml.collections import CollectionKeys, ModeKeys
from otel_ml.diagnosis.finding import Finding
from otel_ml.store.table import Ints, Series

LOSS = "loss"
TRAIN, EVAL = ModeKeys.TRAIN, ModeKeys.EVAL

_ROOM = 60_000  # Points of all curves together.
_MOST_CURVES = 300
_UNFOLDED = 8

# The curves of each chart, by its scalar and the mode whose steps it is drawn over.
Charts = dict[tuple[str, ModeKeys], list[Curve]]


def read(contents: Contents) -> Charts:
    """The loss comes first. Evaluations are drawn where they fell in the training."""
    named = sum(len(contents.run.scalar_names(mode)) for mode in contents.modes)
    room = min(_ROOM // min(max(named, 1), _MOST_CURVES), steps.MOST_POINTS)
    charts: Charts = {}
    for mode in contents.modes:
        timeline = _Timeline(contents) if mode is EVAL and TRAIN in contents.modes else None
        for name, series in contents.scalars(mode):
            key = name, mode
            means = timeline.means(*series) if timeline else None
            # The batches of a lone evaluation say more than their mean, unless training has a curve to join.
            if means and (len(means[0]) > 1 or len(series[0]) == 1 or (name, TRAIN) in charts):
                key, series = (name, TRAIN), means
            most = steps.MOST_POINTS if name == LOSS else room
            charts.setdefault(key, []).append(steps.curve(mode.name.lower(), *series, most))
    aliases = {*contents.collections.get(CollectionKeys.LOSSES, ())} - {LOSS}  # smdebug's names for it.
    for name, mode in [*charts]:
        if name in aliases and _same(charts[name, mode], charts.get((LOSS, mode), [])):
            del charts[name, mode]
    return {key: charts[key] for key in sorted(charts, key=lambda key: _interest(key[0]))}


def _interest(name: str) -> tuple[object, ...]:
    """Families such as `feature_importance/...` are long, and would push the rest out of sight."""
    return name != LOSS, "loss" not in name, "/" in name, name == "batch_size", natural_order(name)


def section(charts: Charts, findings: Sequence[Finding]) -> Section | None:
    losses, others, constants = [], [], []
    for (name, mode), curves in [*charts.items()][:_MOST_CURVES]:
        if name == LOSS:
            losses.append(steps.lines("Loss", curves, mode, findings, _caption(curves, mode)))
        elif len(curves) == 1 and (curves[0].values == curves[0].values[0]).all():
            constants.append([_title(name, curves), f"{curves[0].values[0]:.6g}"])
        else:
            others.append(steps.lines(_title(name, curves), curves, mode))
    first, rest = others[:_UNFOLDED], others[_UNFOLDED:]
    left_out = len(charts) - _MOST_CURVES
    content = [
        losses,
        tag("div.grid.small" if losses else "div.grid", first) if first else None,
        markup.folded(f"{len(rest):,} more", tag("div.grid.small", rest)) if rest else None,
        markup.table(["Scalars that kept one value", ""], constants, "words") if constants else None,
        markup.note(f"Not shown, for lack of room: {counted(left_out, 'scalar')}.") if left_out > 0 else None,
    ]
    return Section("scalars", "Loss and scalars" if losses else "Scalars", content) if charts else None


def _title(name: str, curves: list[Curve]) -> str:
    modes = [each.name for each in curves]
    return f"{name} ({modes[0]})" if modes in (["eval"], ["predict"]) else name


def _caption(curves: list[Curve], mode: ModeKeys) -> str:
    parts = ["The bold line is a running median"] * any(each.trend is not None for each in curves)
    parts += ["An evaluation is the mean of its batches"] * (mode is TRAIN and curves[-1].name == "eval")
    return ". ".join(parts)


def _same(curves: list[Curve], others: list[Curve]) -> bool:
    """Where both have a point. One may have been saved less often."""
    for one, other in zip(curves, others, strict=False):
        _, ours, theirs = np.intersect1d(one.steps, other.steps, return_indices=True)
        if not len(ours) or not np.allclose(one.values[ours], other.values[theirs], atol=0, equal_nan=True):
            return False
    return bool(others)


class _Timeline:
    """Which train step each eval step came after."""

    def __init__(self, contents: Contents) -> None:
        self._train, self._eval = (self._steps(contents, mode) for mode in (TRAIN, EVAL))

    def means(self, eval_steps: Ints, values: Floats) -> Series | None:
        """One point for each evaluation."""
        if not (len(self._train[0]) and len(self._eval[0])):
            return None
        global_steps = _at_or_before(*self._eval, eval_steps)
        after, rounds = np.unique(_at_or_before(*self._train[::-1], global_steps), return_inverse=True)
        return after, np.bincount(rounds, values) / np.bincount(rounds)

    @staticmethod
    def _steps(contents: Contents, mode: ModeKeys) -> tuple[Ints, Ints]:
        """The mode's own numbers, and the global ones."""
        table = contents.table(mode)
        if len(table.steps):
            return table.steps, table.global_steps
        saved = contents.saved_steps(mode)
        return np.array(saved, int), np.array(
            [contents.run.global_step(mode, step) or 0 for step in saved], int
        )


def _at_or_before(keys: Ints, values: Ints, wanted: Ints) -> Ints:
    return values[np.maximum(np.searchsorted(keys, wanted, side="right") - 1, 0)]
