"""Our instruments, as plain descriptions."""

from __future__ import annotations

from typing import Literal, NamedTuple

from otel_ml.collections import Collection
from otel_ml.telemetry import names

# From 100 µs to 10 min. No bucket is more than 1.67 times as wide as the one before, which bounds the
# error of a percentile.
DURATION_BOUNDS = (
    *(float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 1.5, 2, 3, 5, 7)),
    *(100.0, 150.0, 200.0, 300.0, 450.0, 600.0),
)


class Instrument(NamedTuple):
    kind: Literal["duration", "tensor", "gauge", "counter", "level"]
    name: str
    unit: str
    description: str
    keys: tuple[str, ...]  # Its attributes, beside the run and the rank.
    open_ended: bool = False  # The user's names are among their values, so its series count toward the cap.
    bounds: tuple[float, ...] = DURATION_BOUNDS  # Of a duration's buckets.


STEP_DURATION = Instrument("duration", names.STEP_DURATION, "s", "Duration of a step.", (names.MODE,))
PHASE_DURATION = Instrument(
    "duration", names.PHASE_DURATION, "s", "Time that a step spent in a phase.", (names.MODE, names.PHASE)
)
_COMPONENT = (names.COMPONENT_NAME, names.PIPELINE_NAME, names.MODE)  # They have a cap of their own.
COMPONENT_DURATION = Instrument(
    "duration", names.COMPONENT_DURATION, "s", "Duration of a call.", (*_COMPONENT, names.ERROR_TYPE)
)
FIRST_ITEM = Instrument("duration", names.FIRST_ITEM, "s", "Time until a stream's first item.", _COMPONENT)
STEP_NUMBER = Instrument(
    "gauge", names.STEP_NUMBER, "", "The step of the points at this time.", (names.MODE,)
)
LOSS = Instrument("gauge", names.LOSS, "", "A step's loss.", (names.MODE,))
SCALAR = Instrument("gauge", names.SCALAR, "", "A step's scalar.", (names.MODE, names.SCALAR_NAME), True)
REDUCTION = Instrument(
    "gauge",
    names.REDUCTION,
    "",
    "A statistic of a tensor.",
    (names.MODE, names.COLLECTION, names.TENSOR_NAME, names.TENSOR_PART, names.REDUCTION_NAME),
    open_ended=True,
)
SAMPLES = Instrument("counter", names.SAMPLES, "{sample}", "Samples processed.", (names.MODE,))
TOKENS = Instrument("counter", names.TOKENS, "{token}", "Tokens processed.", (names.MODE,))
STEP_AGE = Instrument("gauge", names.STEP_AGE, "s", "Time since a step last ended.", (names.PHASE,))
FINDINGS = Instrument("counter", names.FINDINGS, "{finding}", "What rules found.", (names.MODE, names.RULE))
NON_FINITE = Instrument(
    "counter",
    names.NON_FINITE,
    "{value}",
    "NaN and infinite values seen.",
    (names.MODE, names.SCALAR_NAME, names.TENSOR_NAME),
)
DROPPED = Instrument("counter", names.DROPPED, "{item}", "Telemetry that was not delivered.", (names.SIGNAL,))
CPU_TIME = Instrument("counter", names.CPU_TIME, "s", "CPU time that recording took.", ())


def of_collection(collection: Collection) -> Instrument:
    keys = (names.MODE, names.TENSOR_NAME, names.TENSOR_PART)
    return Instrument("tensor", collection.instrument_name, "", "A tensor's values at one step.", keys, True)
