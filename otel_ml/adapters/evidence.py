"""What evidence for diagnosis means in every framework. `store/notes.py` describes the notes themselves."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from otel_ml.recording.lane import EVIDENCE
from otel_ml.store.notes import UPDATES
from otel_ml.telemetry.step import TRAIN, Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look
    from otel_ml.recording.recorder import Recorder
    from otel_ml.recording.run import Run

SAMPLE = 512  # Values of each parameter,
_RUN = 4  # so many side by side: each place costs a miss of the cache.

# A unit whose value never exceeds this passes on no gradient to speak of. Smooth ones go by their input.
SILENT = {"relu": 0.0, "relu6": 0.0, "hardswish": -3.0, "gelu": -3.5, "silu": -7.0}
# The middle of the output's range, and the distance from it at which the slope is 2% of its largest.
FLAT = {"tanh": (0.0, 0.99), "sigmoid": (0.5, 0.495)}


def is_due(look: Look) -> bool:
    """Whether a step may be one whose activations and updates are sampled."""
    return any(mode == TRAIN and EVIDENCE in due for mode, due in look)


@contextmanager
def charged(recorder: Recorder) -> Iterator[None]:
    """To the budget for summaries, which then spaces them further apart."""
    started = time.thread_time_ns()
    try:
        yield
    finally:
        recorder.pipeline.budget.summaries.charge(time.thread_time_ns() - started)


def rows_of(shape: Sequence[int | None], rows: int) -> tuple[slice, ...]:
    """An even sample of up to about so many `rows`, from an activation with its units on the last axis."""
    most = round(rows ** (1 / max(len(shape) - 1, 1)))
    return tuple(
        slice(None, most) if length is None else slice(None, None, max(math.ceil(length / most), 1))
        for length in shape[:-1]
    )


def describe_units(activation: str, units: int, rows: int, share: float, after: str | None) -> dict[str, Any]:
    described = {"activation": activation, "units": units, "rows": rows}
    described["saturated" if activation in FLAT else "dead"] = round(share, 4)
    return described if after is None else described | {"after": after}


@lru_cache(maxsize=256)
def places(size: int) -> npt.NDArray[np.int64]:
    """`SAMPLE` flat indices, which come round again if there are fewer values.

    Steps of the golden ratio spread evenly, and never keep to a few columns as a fixed stride can.
    """
    indices, runs = np.arange(SAMPLE, dtype=np.int64), size // _RUN
    if size <= SAMPLE:
        return indices % size
    stride = round(runs * 0.6180339887)
    while math.gcd(stride, runs) != 1:
        stride += 1
    return indices // _RUN * stride % runs * _RUN + indices % _RUN


class Movement(NamedTuple):
    """Of one parameter's sample."""

    name: str
    owned: bool  # By the optimizer whose update this was.
    change: float  # The norm of that update,
    size: float  # and of the weights before it.
    pushed: bool  # Its gradient is not zero.
    still: bool  # It is as it was at the last summarised step.
    rate: float | None = None  # Its group's learning rate.
    resting: bool = False  # Its model is in evaluation mode, and no optimizer holds any of it.


def note_updates(step: Step, movements: Iterable[Movement]) -> None:
    pushed = [each for each in movements if each.pushed]
    if pushed and not step.skipped:
        ratios = {
            each.name: float(f"{each.change / each.size:.4g}")
            for each in pushed
            if each.owned and each.size > 0 and math.isfinite(each.change / each.size)
        }
        rates = {each.name: each.rate for each in pushed if each.rate is not None}
        resting = [each.name for each in pushed if each.resting]
        step.note(
            UPDATES,
            ratios=ratios,
            unchanged=[each.name for each in pushed if each.still],
            unowned=[each.name for each in pushed if each.still and not each.owned],
            **({"rates": rates} if len(set(rates.values())) > 1 else {}),
            **({"resting": resting} if resting else {}),
        )


def upcoming_step(run: Run) -> tuple[str, int] | None:
    """The marked step, or else the likely next. A step that is compiled whole is not seen to begin."""
    if (step := run.current()) is not None:
        return step.mode, step.number
    return None if (last := run.recorder.last) is None else (last.mode, last.number + 1)
