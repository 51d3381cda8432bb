"""The numbers about steps and scalars that `show` and `report` share."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from otel_ml._text import counted
from otel_ml.cli.bins import Floats
from otel_ml.cli.contents import GLOBAL, Contents
from otel_ml.collections import ModeKeys
from otel_ml.store.table import FAILED, SKIPPED, StepBlock

DURATION_KEYS = ("sum", "p50", "p95", "p99", "max")

_FLAGS = {FAILED: "ended in an error", SKIPPED: "skipped the update"}


class Timing(NamedTuple):
    """One worker's steps in one mode, in seconds. smdebug times nothing, so its runs have only `steps`."""

    steps: int
    duration: dict[str, float]
    phases: dict[str, float]


def of_mode(contents: Contents, mode: ModeKeys) -> Timing:
    table = contents.table(mode)
    if not len(table.steps):
        saved = contents.saved_steps(mode)
        numbered_apart = mode is not GLOBAL or contents.modes == [GLOBAL]
        return Timing(saved[-1] + 1 if saved and numbered_apart else len(saved), {}, {})
    durations = table.durations
    nanoseconds = [durations.sum(dtype=float), *np.percentile(durations, [50, 95, 99]), durations.max()]
    return Timing(
        steps=len(table.steps),
        duration={key: float(time) / 1e9 for key, time in zip(DURATION_KEYS, nanoseconds, strict=True)},
        phases={
            name: float(spent[spent >= 0].sum(dtype=float)) / 1e9 for name, spent in table.phases.items()
        },
    )


def flagged(table: StepBlock, noun: str) -> list[str]:
    """Such as `2 steps skipped the update`, where `noun` is what a step is called."""
    counts = {what: int(np.count_nonzero(table.flags & flag)) for flag, what in _FLAGS.items()}
    return [f"{counted(count, noun)} {what}" for what, count in counts.items() if count]


def of_scalar(values: Floats) -> dict[str, float]:
    """`min` and `max` are of the finite values. `non_finite` counts the others, where there are any."""
    finite = values[np.isfinite(values)]
    figures = {
        "count": len(values),
        "first": float(values[0]),
        "last": float(values[-1]),
        "min": float(finite.min()) if len(finite) else math.nan,
        "max": float(finite.max()) if len(finite) else math.nan,
    }
    return figures if len(finite) == len(values) else {**figures, "non_finite": len(values) - len(finite)}
