"""What a batch of steps adds to the metrics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from otel_ml.recording.catalog import Catalog, Use
from otel_ml.store.table import StepBlock
from otel_ml.telemetry import instruments
from otel_ml.telemetry.aggregation import Examples
from otel_ml.telemetry.meters import Meter
from otel_ml.telemetry.step import BATCH_SIZE, LOSS, TOKENS, Reading, Step

Due = Sequence[tuple[Reading, Use]]

_COUNTED = {BATCH_SIZE: instruments.SAMPLES, TOKENS: instruments.TOKENS}


def due_readings(step: Step, catalog: Catalog) -> Iterator[tuple[Reading, Use]]:
    """A tensor is read before its step's number is sure. Now it is, and each schedule has the last word."""
    for reading in step.readings.values():
        for use in () if reading.replica else map(catalog.use, reading.uses):
            if use.key in reading.off_schedule or use.schedules[step.mode] in step.due:
                yield reading, use


def reductions(reading: Reading, use: Use) -> dict[str, float]:
    if not use.from_summary:
        found = reading.reductions or {}
        return {name: found[name] for name in use.reductions if name in found}
    summary = reading.summary
    if summary is None or not use.reductions:
        return {}
    return {
        "min": summary.min,
        "max": summary.max,
        "mean": summary.mean,
        "std": summary.std,
        "l2": summary.l2,
    }


def measure_block(meter: Meter, mode: str, block: StepBlock, examples: Examples) -> None:
    """Histograms and counters, which count every step. `examples` are by row."""
    if len(block.steps):
        meter.record(instruments.STEP_DURATION, (mode,), block.durations / 1e9, examples)
        for phase, column in block.phases.items():
            present, own = column >= 0, examples
            if examples and not present.all():
                places = np.cumsum(present) - 1
                own = {int(places[row]): example for row, example in examples.items() if present[row]}
            meter.record(instruments.PHASE_DURATION, (mode, phase), column[present] / 1e9, own)
    for name, (_, values) in block.scalars.items():
        finite = np.isfinite(values)
        if not finite.all():
            meter.record(instruments.NON_FINITE, (mode, name, None), np.array([np.count_nonzero(~finite)]))
        if name in _COUNTED:
            meter.record(_COUNTED[name], (mode,), np.array([int(values[finite].clip(0, 2**40).sum())]))


def measure_scalars(meter: Meter, step: Step) -> None:
    meter.gauge(instruments.STEP_NUMBER, (step.mode,), step.number)
    for name, value in step.scalars.items():
        if name == LOSS:
            meter.gauge(instruments.LOSS, (step.mode,), value)
        else:
            meter.gauge(instruments.SCALAR, (step.mode, name), value)


def measure_tensors(meter: Meter, mode: str, due: Due) -> None:
    counted = set()
    for reading, use in due:
        name, summary, part = reading.name, reading.summary, "shard" if reading.shard else None
        if not use.measured or summary is None:
            continue
        if summary.magnitudes:
            part = "magnitude" if part is None else "shard magnitude"
        if use.histogram:
            meter.snapshot(use.instrument, (mode, name, part), summary)
        if summary.count:
            meter.gauges(instruments.REDUCTION, (mode, use.name, name, part), reductions(reading, use))
        if (non_finite := summary.nan_count + summary.inf_count) and name not in counted:
            counted.add(name)
            meter.record(instruments.NON_FINITE, (mode, None, name), np.array([non_finite]))
