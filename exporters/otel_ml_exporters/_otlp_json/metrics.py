"""Metrics as one line of MetricsData."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import isfinite
from numbers import Integral
from operator import itemgetter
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
    return f'{{"resourceMetrics":[{",".join(map(_resource, data.resource_metrics))}]}}'


def _resource(group: ResourceMetrics) -> str:
    return (
        f'{{{resource_head(group.resource)},"scopeMetrics":[{",".join(map(_scope, group.scope_metrics))}]}}'
    )


def _scope(group: ScopeMetrics) -> str:
    return f'{{{scope_head(group.scope)},"metrics":[{",".join(map(_metric, group.metrics))}]}}'


def _metric(metric: Metric) -> str:
    data = metric.data
    kind, encode_point = next(entry for cls, entry in _KINDS.items() if isinstance(data, cls))
    members = f'"dataPoints":[{",".join(map(encode_point, data.data_points))}]'
    if not isinstance(data, Gauge):
        members += f',"aggregationTemporality":{int(data.aggregation_temporality)}'
    if isinstance(data, Sum):
        members += f',"isMonotonic":{"true" if data.is_monotonic else "false"}'
    return (
        f'{{"name":{quote(metric.name)},"description":{quote(metric.description or "")},'
        f'"unit":{quote(metric.unit or "")},"{kind}":{{{members}}}}}'
    )


def _number(value: Any) -> str:
    if isinstance(value, Integral) and int(value) in INT64:
        return f'"asInt":"{int(value)}"'
    return f'"asDouble":{double(value)}'


def _common(point: NumberDataPoint | HistogramDataPoint | ExponentialHistogramDataPoint) -> str:
    text = f'"attributes":{series_attributes(point.attributes)},"timeUnixNano":"{point.time_unix_nano}"'
    if point.start_time_unix_nano:
        text += f',"startTimeUnixNano":"{point.start_time_unix_nano}"'
    if exemplars := getattr(point, "exemplars", None):  # OpenTelemetry 1.27 has none.
        text += f',"exemplars":[{",".join(map(_exemplar, exemplars))}]'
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
    value = point.value
    if type(value) is float and isfinite(value):  # Nearly all are, and this spares them two calls.
        return f'{{{_common(point)},"asDouble":{value!r}}}'
    return f"{{{_common(point)},{_number(value)}}}"


def _totals(point: HistogramDataPoint | ExponentialHistogramDataPoint) -> str:
    text = f'{_common(point)},"count":"{point.count}"'
    for key, value in (("sum", point.sum), ("min", point.min), ("max", point.max)):
        if value is not None:
            text += f',"{key}":{double(value)}'
    return text


_SMALL = tuple(f'"{count}"' for count in range(4096))


def _counts(counts: Sequence[int]) -> str:
    # Most counts are small, and looking their text up takes a third of the time of formatting them.
    if len(counts) > 1 and max(counts) < len(_SMALL):
        return f"[{','.join(itemgetter(*counts)(_SMALL))}]"
    template = '"%d",' * len(counts)
    return f"[{template[:-1] % tuple(counts)}]"


def _histogram_point(point: HistogramDataPoint) -> str:
    bounds = ",".join(map(double, point.explicit_bounds))
    return f'{{{_totals(point)},"bucketCounts":{_counts(point.bucket_counts)},"explicitBounds":[{bounds}]}}'


def _exponential_point(point: ExponentialHistogramDataPoint) -> str:
    text = f'{_totals(point)},"scale":{point.scale},"zeroCount":"{point.zero_count}","flags":{point.flags}'
    for sign, buckets in (("positive", point.positive), ("negative", point.negative)):
        if len(buckets.bucket_counts):
            text += f',"{sign}":{{"offset":{buckets.offset},"bucketCounts":{_counts(buckets.bucket_counts)}}}'
    return f"{{{text}}}"


_KINDS: dict[type, tuple[str, Callable[[Any], str]]] = {
    Gauge: ("gauge", _number_point),
    Sum: ("sum", _number_point),
    Histogram: ("histogram", _histogram_point),
    ExponentialHistogram: ("exponentialHistogram", _exponential_point),
}
