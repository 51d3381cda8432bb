"""A request of metrics as protobuf bytes.

The stock encoder builds every attribute of every point anew, which for a model's tensors costs more than
summarising them. Here a series' attributes are encoded once.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any

from opentelemetry.sdk.metrics import export

from otel_ml.store.counts import varints
from otel_ml.store.protobuf import FIXED64, bytes_field, double_field, int_field, tag
from otel_ml.telemetry.aggregation import figures_of
from otel_ml.telemetry.points import Column, SeriesAttributes, Snapshots, parts_of

_START, _TIME, _COUNT, _DOUBLE, _INT, _ZEROS = (tag(number, FIXED64)[0] for number in (2, 3, 4, 4, 6, 7))
_pack_double, _pack_int = struct.Struct("<BQBQBd").pack, struct.Struct("<BQBQBq").pack
_pack_counted, _pack_fixed = struct.Struct("<BQBQBQ").pack, struct.Struct("<BQ").pack
_pack_figure = struct.Struct("<Bd").pack


def encode_metrics(data: export.MetricsData) -> bytes:
    return b"".join(bytes_field(1, _resource(group)) for group in data.resource_metrics)


def _resource(group: export.ResourceMetrics) -> bytes:
    resource = bytes_field(1, _attributes(1, group.resource.attributes))
    return resource + b"".join(bytes_field(2, _scope(each)) for each in group.scope_metrics)


def _scope(group: export.ScopeMetrics) -> bytes:
    scope = bytes_field(1, _text(1, group.scope.name) + _text(2, group.scope.version or ""))
    return scope + b"".join(bytes_field(2, _metric(each)) for each in group.metrics)


def _metric(metric: export.Metric) -> bytes:
    data: Any = metric.data
    number, encode = _KINDS[type(data)]
    encoded: list[bytes] = []
    for part in parts_of(data.data_points):
        encoded += _column(part) if isinstance(part, Column) else (encode(part),)
    points = [_field_head(1, len(point)) + point for point in encoded]
    if not isinstance(data, export.Gauge):
        points.append(int_field(2, int(data.aggregation_temporality)))
    if isinstance(data, export.Sum):
        points.append(int_field(3, data.is_monotonic))
    head = _text(1, metric.name) + _text(2, metric.description or "") + _text(3, metric.unit or "")
    return head + bytes_field(number, b"".join(points))


def _column(column: Column) -> list[bytes]:
    start, time = column.start_time_unix_nano, column.time_unix_nano
    rows = zip(column.attributes, column.values, strict=True)
    if isinstance(column, Snapshots):
        return [
            _series(1, series) + _totals(start, time, each.count, figures_of(each), 12) + _exponential(each)
            for series, each in rows
        ]
    return [_series(7, series) + _number(start, time, value) for series, value in rows]


def _number_point(point: Any) -> bytes:
    return _series(7, point.attributes) + _number(
        point.start_time_unix_nano, point.time_unix_nano, point.value
    )


def _histogram_point(point: Any) -> bytes:
    counts, bounds = point.bucket_counts, point.explicit_bounds
    buckets = bytes_field(6, struct.pack(f"<{len(counts)}Q", *counts))
    buckets += bytes_field(7, struct.pack(f"<{len(bounds)}d", *bounds))
    return _series(9, point.attributes) + _totals_of(point, 11) + buckets + _exemplars(8, point)


def _exponential_point(point: Any) -> bytes:
    return _series(1, point.attributes) + _totals_of(point, 12) + _exponential(point) + _exemplars(11, point)


def _number(start: int, time: int, value: Any) -> bytes:
    if type(value) is not float and _is_int64(value):
        return _pack_int(_START, start, _TIME, time, _INT, value)
    return _pack_double(_START, start, _TIME, time, _DOUBLE, value)


def _exponential(histogram: Any) -> bytes:
    """The buckets of a point or a summary."""
    encoded = _signed(6, histogram.scale) + _pack_fixed(_ZEROS, histogram.zero_count)
    for number, sign in ((8, histogram.positive), (9, histogram.negative)):
        if packed := varints(sign.bucket_counts):
            head = _signed(1, sign.offset) + _field_head(2, len(packed))
            encoded += _field_head(number, len(head) + len(packed)) + head + packed
    return encoded


def _totals_of(point: Any, min_number: int) -> bytes:
    figures = point.sum, point.min, point.max
    return _totals(point.start_time_unix_nano, point.time_unix_nano, point.count, figures, min_number)


def _totals(start: int, time: int, count: int, figures: tuple[Any, Any, Any], min_number: int) -> bytes:
    encoded = _pack_counted(_START, start, _TIME, time, _COUNT, count)
    for number, value in zip((5, min_number, min_number + 1), figures, strict=True):
        if value is not None:
            encoded += _pack_figure(number << 3 | FIXED64, value)
    return encoded


def _exemplars(number: int, point: Any) -> bytes:
    encoded = b""
    for each in getattr(point, "exemplars", ()):  # OpenTelemetry 1.27 has none.
        fields = _pack_fixed(_START, each.time_unix_nano) + double_field(3, each.value)
        if each.span_id and each.trace_id:
            fields += bytes_field(4, each.span_id.to_bytes(8, "big"))
            fields += bytes_field(5, each.trace_id.to_bytes(16, "big"))
        encoded += bytes_field(number, fields + _attributes(7, each.filtered_attributes))
    return encoded


def _series(number: int, attributes: SeriesAttributes) -> bytes:
    """A series has one kind of point, and so its attributes always have the same field `number`."""
    if attributes.protobuf is None:
        attributes.protobuf = _attributes(number, attributes)
    return attributes.protobuf


def _attributes(number: int, attributes: Mapping[str, Any] | None) -> bytes:
    pairs = (attributes or {}).items()
    return b"".join([_pair(number, key, _frozen(value)) for key, value in pairs])


@lru_cache(maxsize=4096, typed=True)  # Most are in many series.
def _pair(number: int, key: str, value: Any) -> bytes:
    return bytes_field(number, _text(1, key) + bytes_field(2, _any_value(value)))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _any_value(value: Any) -> bytes:
    if isinstance(value, bool):
        return int_field(2, value)
    if _is_int64(value):
        return int_field(3, int(value))
    if isinstance(value, float):
        return double_field(4, value)
    if isinstance(value, tuple):
        return bytes_field(5, b"".join(bytes_field(1, _any_value(each)) for each in value))
    return b"" if value is None else _text(1, str(value))


def _text(number: int, text: str) -> bytes:
    return bytes_field(number, text.encode(errors="replace"))


@lru_cache(maxsize=4096)
def _field_head(number: int, length: int) -> bytes:
    return bytes_field(number, b"", length)


@lru_cache(maxsize=1024)
def _signed(number: int, value: int) -> bytes:
    return int_field(number, value << 1 ^ value >> 63)


def _is_int64(value: Any) -> bool:
    return isinstance(value, Integral) and -(2**63) <= int(value) < 2**63


_KINDS: dict[type, tuple[int, Callable[[Any], bytes]]] = {
    export.Gauge: (5, _number_point),
    export.Sum: (7, _number_point),
    export.Histogram: (9, _histogram_point),
    export.ExponentialHistogram: (10, _exponential_point),
}
