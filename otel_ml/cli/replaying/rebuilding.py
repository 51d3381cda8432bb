"""The signals that a run did not store: the points of smdebug's, and the last spans of a killed process."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_ml._version import __version__
from otel_ml.cli.contents import Contents
from otel_ml.collections import Collection, ModeKeys
from otel_ml.store.catalog import Entry
from otel_ml.store.stored_attempt import Attempt
from otel_ml.store.table import FAILED, StepBlock
from otel_ml.telemetry import instruments, names
from otel_ml.telemetry.meters import PointMeter
from otel_ml.telemetry.points import Points
from otel_ml.telemetry.step import LOSS
from otel_ml.telemetry.views import Views

_STATISTICS = ("min", "max", "mean", "std", "l2")


def entries(stored: Attempt, worker: str) -> list[Entry]:
    found = stored.catalog.refresh().entries[ModeKeys.GLOBAL].get(worker, {})
    return [found[step] for step in sorted(found)]


def steps(contents: Contents, worker: str, identity: dict[str, Any], max_series: int) -> Iterator[Points]:
    """Each saved step's points, at the time that it was written; and last the counters."""
    stored = contents.stored
    meter: PointMeter | None = None
    scalars = {
        mode: {name: dict(zip(*(a.tolist() for a in series), strict=True)) for name, series in found}
        for mode in contents.modes
        for found in [contents.scalars(mode, worker)]
    }
    for entry in entries(stored, worker):
        if (time := stored.written_at(entry)) is None:
            yield Points()
            continue
        meter = meter or PointMeter(Views(), identity, time, max_series)
        step = entry.global_step if entry.mode is ModeKeys.GLOBAL else entry.mode_step
        # A script that never told smdebug its mode was training.
        mode = "train" if contents.modes == [ModeKeys.GLOBAL] else entry.mode.name.lower()
        meter.gauge(instruments.STEP_NUMBER, (mode,), step)
        for name, values in scalars.get(entry.mode, {}).items():
            if step in values:
                _measure_scalar(meter, mode, name, values[step])
        for collection, members in contents.tensors.items():
            for name in filter(entry.contents.slots.names.__contains__, members):
                where = name, step, entry.mode, worker
                reductions = contents.reductions(*where)
                if (summary := contents.summary(*where)) is not None:
                    meter.snapshot(
                        instruments.of_collection(Collection(collection)), (mode, name, None), summary
                    )
                    reductions = {
                        each: getattr(summary, each) for each in _STATISTICS if summary.count
                    } | reductions
                    if bad := summary.nan_count + summary.inf_count:
                        meter.record(instruments.NON_FINITE, (mode, None, name), np.array([bad]))
                meter.gauges(instruments.REDUCTION, (mode, collection, name, None), reductions)
        meter.stamp(time)
        yield meter.take_points()
    if meter is not None:
        yield Points(meter.totals())


def undecided_spans(
    blocks: Iterable[StepBlock], worker: str, identity: dict[str, Any], resource: Resource
) -> Iterator[ReadableSpan]:
    """Each step is a trace of one span: the table knows how long its phases took, but not when."""
    for block in blocks:
        mode = block.mode.name.lower()
        losses = dict(zip(*(each.tolist() for each in block.scalars.get(LOSS, ())), strict=True))
        columns = (each.tolist() for each in (block.steps, block.starts, block.durations, block.flags))
        for step, start, duration, flags in zip(*columns, strict=True):
            attributes = {**identity, names.MODE: mode, names.STEP: step}
            if (loss := losses.get(step)) is not None:
                attributes[names.LOSS] = loss if math.isfinite(loss) else json.dumps(loss)
            yield ReadableSpan(
                names.step_span(mode),
                _context_of((identity, worker, mode, step, start)),
                resource=resource,
                attributes=attributes,
                status=trace.Status(trace.StatusCode.ERROR if flags & FAILED else trace.StatusCode.UNSET),
                start_time=start,
                end_time=start + duration,
                instrumentation_scope=InstrumentationScope(names.SCOPE, __version__),
            )


def _context_of(key: object) -> trace.SpanContext:
    """The same each time, so that sending a run twice changes nothing."""
    digest = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=24).digest(), "big")
    return trace.SpanContext(*divmod(digest, 2**64), False, trace.TraceFlags(trace.TraceFlags.SAMPLED))


def _measure_scalar(meter: PointMeter, mode: str, name: str, value: float) -> None:
    if name == LOSS:
        meter.gauge(instruments.LOSS, (mode,), value)
    else:
        meter.gauge(instruments.SCALAR, (mode, name), value)
    if not np.isfinite(value):
        meter.record(instruments.NON_FINITE, (mode, name, None), np.array([1]))
