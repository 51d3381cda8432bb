"""Metrics as one line of MetricsData."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import isfinite
from numbers import Integral
from typing import Any

from opentelemetry.sdk.metrics.export import (
    ExponentialHistogram,
    ExponentialHistogramDataPoint,
    Gauge,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricsData,
    NumberDataPoint,
    ResourceMetrics,
    ScopeMetrics,
    Sum,
)

from otel_ml.store.counts import quoted
from otel_ml.telemetry.aggregation import figures_of
from otel_ml.telemetry.points import Column, Snapshots, parts_of
from otel_ml_exporters._otlp_json.common import (
    INT64,
    attribute_list,
    double,
    quote,
    resource_head,
    scope_head,
    series_attributes,
)


def encode_metrics(data: MetricsData) -> str:
    # A line may have hundreds of kilobytes, so its pieces are joined only once.
    return "".join(['{"resourceMetrics":[', *_listed(map(_resource, data.resource_metrics)), "]}"])


def _listed(items: Iterable[list[str]]) -> list[str]:
    """The pieces of them all, with commas between."""
    pieces: list[str] = []
    for item in items:
        pieces += (",", *item) if pieces else item
    return pieces


def _resource(group: ResourceMetrics) -> list[str]:
    scopes = _listed(map(_scope, group.scope_metrics))
    return [f'{{{resource_head(group.resource)},"scopeMetrics":[', *scopes, "]}"]


def _scope(group: ScopeMetrics) -> list[str]:
    return [f'{{{scope_head(group.scope)},"metrics":[', *_listed(map(_metric, group.metrics)), "]}"]


def _metric(metric: Metric) -> list[str]:
    data = metric.data
    kind, encode_point = next(entry for cls, entry in _KINDS.items() if isinstance(data, cls))
    points: list[str] = []
    for part in parts_of(data.data_points):
        points += _column(part) if isinstance(part, Column) else (encode_point(part),)
    members = ""
    if not isinstance(data, Gauge):
        members += f',"aggregationTemporality":{int(data.aggregation_temporality)}'
    if isinstance(data, Sum):
        members += f',"isMonotonic":{"true" if data.is_monotonic else "false"}'
    head = (
        f'{{"name":{quote(metric.name)},"description":{quote(metric.description or "")},'
        f'"unit":{quote(metric.unit or "")},"{kind}":{{"dataPoints":['
    )
    return [head, ",".join(points), f"]{members}}}}}"]


def _column(column: Column) -> list[str]:
    time = _times(column)
    rows = zip(
        [each.json or series_attributes(each) for each in column.attributes], column.values, strict=True
    )
    if not isinstance(column, Snapshots):
        return [f'{{"attributes":{series},{time},{_number(value)}}}' for series, value in rows]
    return [
        f'{{"attributes":{series},{time},{_totals(each.count, *figures_of(each))},{_exponential(each, 0)}}}'
        for series, each in rows
    ]


def _number(value: Any) -> str:
    if type(value) is float and isfinite(value):  # Nearly all are, and this spares them two calls.
        return f'"asDouble":{value!r}'
    if isinstance(value, Integral) and int(value) in INT64:
        return f'"asInt":"{int(value)}"'
    return f'"asDouble":{double(value)}'


def _common(point: NumberDataPoint | HistogramDataPoint | ExponentialHistogramDataPoint) -> str:
    text = f'"attributes":{series_attributes(point.attributes)},{_times(point)}'
    if exemplars := getattr(point, "exemplars", None):  # OpenTelemetry 1.27 has none.
        text += f',"exemplars":[{",".join(map(_exemplar, exemplars))}]'
    return text


def _times(point: Any) -> str:
    text = f'"timeUnixNano":"{point.time_unix_nano}"'
    if point.start_time_unix_nano:
        text += f',"startTimeUnixNano":"{point.start_time_unix_nano}"'
    return text


def _exemplar(exemplar: Any) -> str:
    text = (
        f'"filteredAttributes":{attribute_list(exemplar.filtered_attributes)},'
        f'"timeUnixNano":"{exemplar.time_unix_nano}",{_number(exemplar.value)}'
    )
    if exemplar.trace_id and exemplar.span_id:
        text += f',"traceId":"{exemplar.trace_id:032x}","spanId":"{exemplar.span_id:016x}"'
    return f"{{{text}}}"


def _number_point(point: NumberDataPoint) -> str:
    return f"{{{_common(point)},{_number(point.value)}}}"


def _histogram_point(point: HistogramDataPoint) -> str:
    totals = _totals(point.count, point.sum, point.min, point.max)
    counts, bounds = quoted(point.bucket_counts), ",".join(map(double, point.explicit_bounds))
    return f'{{{_common(point)},{totals},"bucketCounts":[{counts}],"explicitBounds":[{bounds}]}}'


def _exponential_point(point: ExponentialHistogramDataPoint) -> str:
    totals = _totals(point.count, point.sum, point.min, point.max)
    return f"{{{_common(point)},{totals},{_exponential(point, point.flags)}}}"


def _totals(count: int, total: float | None, least: float | None, most: float | None) -> str:
    text = f'"count":"{count}"'
    for key, value in (("sum", total), ("min", least), ("max", most)):
        if value is not None:
            text += f',"{key}":{double(value)}'
    return text


def _exponential(histogram: Any, flags: int) -> str:
    """The buckets of a point or a summary."""
    text = f'"scale":{histogram.scale},"zeroCount":"{histogram.zero_count}","flags":{flags}'
    for sign, buckets in (("positive", histogram.positive), ("negative", histogram.negative)):
        if counts := quoted(buckets.bucket_counts):
            text += f',"{sign}":{{"offset":{buckets.offset},"bucketCounts":[{counts}]}}'
    return text


_KINDS: dict[type, tuple[str, Callable[[Any], str]]] = {
    Gauge: ("gauge", _number_point),
    Sum: ("sum", _number_point),
    Histogram: ("histogram", _histogram_point),
    ExponentialHistogram: ("exponentialHistogram", _exponential_point),
}
