"""The points that a run would have had, from its event files: for smdebug's, which stores none."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from otel_ml.cli.contents import Contents
from otel_ml.collections import Collection, ModeKeys
from otel_ml.store.catalog import Entry
from otel_ml.store.stored_attempt import Attempt
from otel_ml.telemetry import instruments, names
from otel_ml.telemetry.meters import PointMeter
from otel_ml.telemetry.points import Points
from otel_ml.telemetry.step import LOSS
from otel_ml.telemetry.views import Views

_STATISTICS = ("min", "max", "mean", "std", "l2")


def entries(stored: Attempt, worker: str) -> list[Entry]:
    found = stored.catalog.refresh().entries[ModeKeys.GLOBAL].get(worker, {})
    return [found[step] for step in sorted(found)]


def steps(contents: Contents, stored: Attempt, worker: str, rank: int, max_series: int) -> Iterator[Points]:
    """Each saved step's points, at the time that it was written; and last the counters."""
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
        common = {names.RUN_ID: contents.run.run_id, names.RANK: rank}
        meter = meter or PointMeter(Views(), common, time, max_series)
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


def _measure_scalar(meter: PointMeter, mode: str, name: str, value: float) -> None:
    if name == LOSS:
        meter.gauge(instruments.LOSS, (mode,), value)
    else:
        meter.gauge(instruments.SCALAR, (mode, name), value)
    if not np.isfinite(value):
        meter.record(instruments.NON_FINITE, (mode, name, None), np.array([1]))
