"""Aggregate measurements as a stream's View asks, into the SDK's own point classes."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from opentelemetry.sdk import metrics as sdk
from opentelemetry.sdk.metrics import export
from opentelemetry.trace import SpanContext

from otel_ml.telemetry.views import Stream
from otel_ml.tensors import Buckets, Summary, merge, summarize

Point = export.NumberDataPoint | export.HistogramDataPoint | export.ExponentialHistogramDataPoint
Values = npt.NDArray[np.float64]

_MIN_SCALE = -4  # Prometheus refuses a whole request for one point below it.
_HAS_EXEMPLARS = hasattr(sdk, "Exemplar")  # From OpenTelemetry 1.28 on.


class Example(NamedTuple):
    """The span of one measurement."""

    span: SpanContext
    time: int


Examples = Mapping[int, Example]  # By the measurement's place in its array.
NO_EXAMPLES: Examples = MappingProxyType({})


class Total:
    """All the measurements of one series so far."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._count = 0
        self._sum: float = 0
        self._min, self._max, self._last = math.inf, -math.inf, 0.0
        self._bounds = np.array([*stream.bounds, math.inf])
        self._buckets = np.zeros(len(self._bounds), np.int64)
        self._summaries: list[Summary] = []
        self._examples: dict[int, tuple[float, Example]] = {}  # Each bucket's latest.

    def add(self, values: Values | npt.NDArray[np.int64], examples: Examples = NO_EXAMPLES) -> None:
        for index, example in examples.items():
            value, bounds = values[index].item(), self._stream.bounds
            self._examples[bisect_left(bounds, value) if bounds else math.frexp(value)[1]] = value, example
        self._count += len(values)
        self._sum += values.sum().item()
        self._last = values[-1].item()
        if self._stream.form == "explicit":
            # Finding the bounds among sorted values is several times faster than each value among the bounds.
            ordered = np.sort(values)
            self._min, self._max = min(self._min, ordered[0].item()), max(self._max, ordered[-1].item())
            below = np.searchsorted(ordered, self._bounds, "right")
            self._buckets += below
            self._buckets[1:] -= below[:-1]
        elif self._stream.form == "exponential":
            self._summaries = [merge([*self._summaries, summarize(values)])]

    def add_summary(self, summary: Summary) -> None:
        """For a tensor under a View that asks for something other than an exponential histogram."""
        if summary.count:
            self._count += summary.count
            self._sum += summary.mean * summary.count
            self._last = summary.mean
            self._min, self._max = min(self._min, summary.min), max(self._max, summary.max)
            values, counts = _midpoints(summary)
            np.add.at(self._buckets, np.searchsorted(self._bounds, values), counts)

    def point(self, attributes: Mapping[str, Any], start: int, time: int) -> Point:
        stream = self._stream
        if stream.form == "exponential":
            return self._with_exemplars(
                exponential_point(fitted(stream, self._summaries), attributes, start, time)
            )
        if stream.form == "explicit":
            buckets = self._buckets.tolist()
            figures = self._count, self._sum, buckets, stream.bounds, self._min, self._max
            return self._with_exemplars(export.HistogramDataPoint(attributes, start, time, *figures))
        return export.NumberDataPoint(
            attributes, start, time, self._sum if stream.form == "sum" else self._last
        )

    def _with_exemplars(self, point: Point) -> Point:
        if not (self._examples and _HAS_EXEMPLARS):
            return point
        exemplars = [
            sdk.Exemplar({}, value, time, span.span_id, span.trace_id)
            for _, (value, (span, time)) in sorted(self._examples.items())
        ]
        return replace(point, exemplars=exemplars)


def zero_point(point: Point, time: int) -> Point:
    """A total as it was before anything was added."""
    head = point.attributes, point.start_time_unix_nano, time
    unknown: Any = None
    if isinstance(point, export.NumberDataPoint):
        return export.NumberDataPoint(*head, type(point.value)(0))
    if isinstance(point, export.HistogramDataPoint):
        counts = [0] * len(point.bucket_counts)
        return export.HistogramDataPoint(*head, 0, 0.0, counts, point.explicit_bounds, unknown, unknown)
    empty = export.Buckets(0, [])
    return export.ExponentialHistogramDataPoint(
        *head, 0, 0.0, point.scale, 0, empty, empty, 0, unknown, unknown
    )


def quantiles(point: Any, fractions: Sequence[float]) -> list[float]:
    """Of an exponential histogram point."""
    if not point.count:
        return [math.nan] * len(fractions)
    signs = (Buckets(each.offset, each.bucket_counts) for each in (point.positive, point.negative))
    summary = Summary(point.count, point.min, point.max, 0, 0, 0, point.zero_count, 0, 0, point.scale, *signs)  # type: ignore[arg-type]
    return [summary.quantile(fraction) for fraction in fractions]


def tensor_point(stream: Stream, summaries: list[Summary], attributes: Mapping[str, Any], time: int) -> Point:
    """A snapshot of one or more tensors, under a View that asks for no exponential histogram."""
    total = Total(stream)
    for summary in summaries:
        total.add_summary(summary)
    return total.point(attributes, time - 1, time)


def fitted(stream: Stream, summaries: list[Summary]) -> Summary:
    """Their values together, in the buckets of the stream's exponential histogram."""
    summary = summaries[0] if len(summaries) == 1 else merge(summaries)
    fit = summary.fit(stream.max_scale, stream.max_size)
    return fit if fit.scale >= _MIN_SCALE else summary.downscale(min(summary.scale, _MIN_SCALE))


def figures_of(summary: Summary) -> tuple[Any, Any, Any]:
    """A histogram's sum, minimum and maximum, or None for each that it lacks."""
    if not summary.count:
        return None, None, None
    total = summary.mean * summary.count
    is_summed = summary.min >= 0 and math.isfinite(total)  # OTLP's rule.
    return total if is_summed else None, summary.min, summary.max


def exponential_point(summary: Summary, attributes: Mapping[str, Any], start: int, time: int) -> Point:
    total, least, most = figures_of(summary)
    positive, negative = export.Buckets(*summary.positive), export.Buckets(*summary.negative)
    buckets = summary.scale, summary.zero_count, positive, negative
    return export.ExponentialHistogramDataPoint(
        attributes, start, time, summary.count, total, *buckets, 0, least, most
    )


def _midpoints(summary: Summary) -> tuple[Values, list[int]]:
    """One value to stand for each bucket, and how many it stands for."""
    values, counts = [np.zeros(1)], [summary.zero_count]
    for sign, buckets in ((1, summary.positive), (-1, summary.negative)):
        indices = buckets.offset + np.arange(len(buckets.bucket_counts))
        values.append(sign * np.exp2((indices + 0.5) / 2.0**summary.scale))
        counts += buckets.bucket_counts
    return np.clip(np.concatenate(values), summary.min, summary.max), counts
