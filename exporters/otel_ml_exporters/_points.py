"""Sort an export's metric points into steps, and within a step into scalars, reductions and summaries."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from opentelemetry.sdk.metrics.export import (
    ExponentialHistogramDataPoint,
    HistogramDataPoint,
    MetricsData,
    NumberDataPoint,
)

from otel_ml.collections import CollectionKeys, ModeKeys
from otel_ml.store.limits import MAX_STEP
from otel_ml.telemetry import names

LOSS = "loss"

Place = tuple[ModeKeys, int | None]  # A mode and a step. Without a step, the export itself is one.
_NO_STEP: Place = (ModeKeys.GLOBAL, None)
_MODES = {mode.name.lower(): mode for mode in ModeKeys}


@dataclass
class StepPoints:
    time: int = 0
    scalars: dict[str, float] = field(default_factory=dict)
    reductions: dict[str, dict[str, float]] = field(default_factory=dict)
    histograms: dict[str, ExponentialHistogramDataPoint] = field(default_factory=dict)
    members: set[tuple[str, str]] = field(default_factory=set)  # Each a collection, and a tensor in it.


def step_number(value: Any) -> int | None:
    return int(float(value)) if isinstance(value, Real) and 0 <= float(value) <= MAX_STEP else None


def by_step(data: MetricsData) -> dict[Place, StepPoints]:
    """In order of time."""
    points = list(_each_point(data))
    places: dict[int, dict[ModeKeys, int]] = defaultdict(dict)
    for metric, point in points:
        if metric == names.STEP_NUMBER and (step := step_number(getattr(point, "value", None))) is not None:
            places[point.time_unix_nano][_mode(point.attributes) or ModeKeys.GLOBAL] = step

    steps: dict[Place, StepPoints] = defaultdict(StepPoints)
    for metric, point in points:
        if metric != names.STEP_NUMBER:
            place = _place(_mode(point.attributes), places.get(point.time_unix_nano, {}))
            _add(steps[place], metric, point, _labels(point.attributes, place[0]))
    return dict(sorted(steps.items(), key=lambda item: item[1].time))


def _each_point(data: MetricsData) -> Iterator[tuple[str, NumberDataPoint | ExponentialHistogramDataPoint]]:
    for metric in (
        m for group in data.resource_metrics for scope in group.scope_metrics for m in scope.metrics
    ):
        for point in metric.data.data_points:
            if not isinstance(point, HistogramDataPoint):
                yield metric.name, point


def _mode(attributes: Mapping[str, Any] | None) -> ModeKeys | None:
    return _MODES.get(str((attributes or {}).get(names.MODE)).lower())


def _place(mode: ModeKeys | None, steps: dict[ModeKeys, int]) -> Place:
    """A stock reader stamps a whole export alike, so one time may have a step for each mode."""
    candidates = (mode, ModeKeys.GLOBAL) if mode else tuple(ModeKeys)
    return next(((each, steps[each]) for each in candidates if each in steps), _NO_STEP)


def _labels(attributes: Mapping[str, Any] | None, filed_under: ModeKeys) -> dict[str, Any]:
    """The attributes that tell a point from the others of its step."""
    implied = {names.RUN_ID, names.RANK}
    mode = _mode(attributes)
    if mode is filed_under or mode is ModeKeys.TRAIN:
        implied.add(names.MODE)
    return {key: value for key, value in (attributes or {}).items() if key not in implied}


def _labelled(name: object, labels: dict[str, Any]) -> str:
    """`queue.length{queue=a}`."""
    listed = ",".join(f"{key}={labels[key]}" for key in sorted(labels, key=str))
    return f"{name}{{{listed}}}" if listed else str(name)


def _add(
    step: StepPoints,
    metric: str,
    point: NumberDataPoint | ExponentialHistogramDataPoint,
    labels: dict[str, Any],
) -> None:
    step.time = max(step.time, point.time_unix_nano)
    if isinstance(point, ExponentialHistogramDataPoint):
        collection = labels.pop(names.COLLECTION, None) or metric.removeprefix(names.TENSOR_PREFIX) or metric
        tensor = _labelled(labels.pop(names.TENSOR_NAME, None) or metric, labels)
        if point.count:
            step.histograms[tensor] = point
            step.members.add((str(collection), tensor))
    elif metric == names.REDUCTION and labels.get(names.TENSOR_NAME) and labels.get(names.REDUCTION_NAME):
        collection = labels.pop(names.COLLECTION, None) or CollectionKeys.DEFAULT
        # A record's name has the reduction before the first slash.
        reduction = str(labels.pop(names.REDUCTION_NAME)).removesuffix("_norm").replace("/", "_")
        tensor = _labelled(labels.pop(names.TENSOR_NAME), labels)
        step.reductions.setdefault(tensor, {})[reduction] = float(point.value)
        step.members.add((str(collection), tensor))
    else:
        given = labels.pop(names.SCALAR_NAME, None) if metric == names.SCALAR else None
        step.scalars[_labelled(LOSS if metric == names.LOSS else given or metric, labels)] = float(
            point.value
        )
