"""Charts whose horizontal axis is the steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from otel_ml.cli import thinning
from otel_ml.cli.bins import Floats
from otel_ml.cli.reporting import markup
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.finding import Finding
from otel_ml.store.table import Ints, Series

MOST_POINTS = 2000

_SHORT = 60  # So few points need no trend beside them.
_WIDE_RANGE = 50
_MOST_MARKS = 5


class Curve(NamedTuple):
    name: str
    steps: Ints
    values: Floats
    trend: Series | None

    def scaled(self, factor: float) -> Curve:
        trend = self.trend and (self.trend[0], self.trend[1] * factor)
        return Curve(self.name, self.steps, self.values * factor, trend)


def curve(name: str, steps: Ints, values: Floats, most: int = MOST_POINTS) -> Curve:
    turns = np.count_nonzero(np.diff(np.diff(values) > 0))
    is_noisy = len(values) > _SHORT and turns > len(values) / 10
    return Curve(
        name, *thinning.thin(steps, values, most), thinning.trend(steps, values) if is_noisy else None
    )


def lines(
    title: str,
    curves: Sequence[Curve],
    mode: ModeKeys | None,
    findings: Sequence[Finding] = (),
    caption: str = "",
    unit: str = "",
) -> markup.Html:
    """The scale is logarithmic where a few great values would flatten the rest. No `mode` means seconds."""
    values = np.concatenate([each.values for each in curves])
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    can_be_log = len(positive) > 0.9 * len(values)
    return markup.chart(
        "lines",
        title,
        caption,
        curves=[each._asdict() for each in curves],
        along=along(mode) if mode else "seconds",
        unit=unit,
        log=bool(positive.max() > _WIDE_RANGE * np.percentile(positive, 25)) if can_be_log else None,
        marks=marks(findings, mode) if mode else [],
    )


def along(mode: ModeKeys) -> str:
    return "step" if mode is ModeKeys.GLOBAL else f"{mode.name.lower()} step"


def marks(findings: Sequence[Finding], mode: ModeKeys) -> list[tuple[int, str]]:
    own = (each for each in findings if mode is ModeKeys.GLOBAL or each.mode == mode.name.lower())
    return [*dict.fromkeys((each.step, each.rule) for each in own)][:_MOST_MARKS]
