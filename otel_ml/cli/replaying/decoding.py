"""A line of OTLP JSON, as the SDK's own spans and points."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk import metrics as sdk
from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_ml.telemetry.aggregation import Point
from otel_ml.telemetry.names import TENSOR_PREFIX
from otel_ml.telemetry.points import SeriesAttributes
from otel_ml.telemetry.views import Stream

Json = dict[str, Any]

_FORMS: dict[str, Any] = {
    "gauge": "last",
    "sum": "sum",
    "histogram": "explicit",
    "exponentialHistogram": "exponential",
}
_DELTA = 1


def spans(document: Json) -> list[ReadableSpan]:
    return [
        _span(span, resource, scope)
        for group in document["resourceSpans"]
        for resource in [_resource(group)]
        for scoped in group.get("scopeSpans", ())
        for scope in [_scope(scoped)]
        for span in scoped.get("spans", ())
    ]


class Points:
    """Each stream and series stays one object from line to line, and deltas add up to totals."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._totals: dict[int, Any] = {}

    def decode(self, document: Json) -> list[tuple[Resource, list[tuple[Stream, Point]]]]:
        decoded = []
        for group in document["resourceMetrics"]:
            resource = _resource(group)
            resource = self._known.setdefault(repr(resource.attributes), resource)
            points = [
                point
                for scoped in group.get("scopeMetrics", ())
                for metric in scoped.get("metrics", ())
                for point in self._of_metric(metric, resource, _scope(scoped))
            ]
            decoded.append((resource, sorted(points, key=lambda each: each[1].time_unix_nano)))
        return decoded

    def _of_metric(
        self, metric: Json, resource: Resource, scope: InstrumentationScope
    ) -> Iterator[tuple[Stream, Point]]:
        if not (kinds := metric.keys() & _FORMS):  # A later release may store others.
            return
        (kind,) = kinds
        data, name = metric[kind], str(metric["name"])
        delta = data.get("aggregationTemporality") == _DELTA
        for each in data["dataPoints"]:
            bounds = tuple(map(float, each.get("explicitBounds", ())))
            if (stream := self._known.get(key := (scope, name, kind, bounds))) is None:
                # A View may have renamed a tensor's metric, but each snapshot has a start time of its own.
                fresh = int(each["timeUnixNano"]) - int(each.get("startTimeUnixNano", 0)) <= 1
                stream = self._known[key] = Stream(
                    *(name, str(metric.get("unit", "")), str(metric.get("description", ""))),
                    keys=frozenset(),
                    form=_FORMS[kind],
                    monotonic=bool(data.get("isMonotonic")),
                    bounds=bounds,
                    snapshots=fresh or (delta and (name.startswith(TENSOR_PREFIX) or kind.startswith("exp"))),
                    scope=scope,
                )
            series = id(resource), stream, repr(each.get("attributes"))
            if series not in self._known:
                self._known[series] = SeriesAttributes(_attributes(each))
            point = _point(each, stream, self._known[series])
            yield stream, self._added_up(point) if delta and not stream.snapshots else point

    def _added_up(self, point: Any) -> Point:
        if (total := self._totals.get(id(point.attributes))) is not None:
            point = replace(point, start_time_unix_nano=total.start_time_unix_nano, **_sums(total, point))
        self._totals[id(point.attributes)] = point
        return point  # type: ignore[no-any-return]


def _sums(total: Any, point: Any) -> Json:
    if isinstance(point, export.NumberDataPoint):
        return {"value": total.value + point.value}
    return {
        "count": total.count + point.count,
        "sum": (total.sum or 0.0) + (point.sum or 0.0),
        "bucket_counts": list(map(sum, zip(total.bucket_counts, point.bucket_counts, strict=True))),
        "min": min((each.min for each in (total, point) if each.min is not None), default=None),
        "max": max((each.max for each in (total, point) if each.max is not None), default=None),
    }


def _point(point: Json, stream: Stream, attributes: SeriesAttributes) -> Any:
    head = attributes, _whole(point.get("startTimeUnixNano", 0)), _whole(point["timeUnixNano"])
    if stream.form in ("last", "sum"):
        return export.NumberDataPoint(*head, _number(point))
    figures: Any = (float(point[key]) if key in point else None for key in ("sum", "min", "max"))
    total, least, most = figures
    count = _whole(point.get("count", 0))
    result: Any
    if stream.form == "explicit":
        counts = list(map(_whole, point["bucketCounts"]))
        result = export.HistogramDataPoint(*head, count, total, counts, stream.bounds, least, most)
    else:
        positive, negative = (_buckets(point.get(sign, {})) for sign in ("positive", "negative"))
        scale, zeros = int(point.get("scale", 0)), _whole(point.get("zeroCount", 0))
        result = export.ExponentialHistogramDataPoint(
            *head, count, total, scale, zeros, positive, negative, 0, least, most
        )
    if "exemplars" in point and hasattr(sdk, "Exemplar"):
        result = replace(result, exemplars=list(map(_exemplar, point["exemplars"])))
    return result


def _buckets(buckets: Json) -> export.Buckets:
    return export.Buckets(int(buckets.get("offset", 0)), list(map(_whole, buckets.get("bucketCounts", ()))))


def _exemplar(exemplar: Json) -> Any:
    ids = (int(exemplar[key], 16) if key in exemplar else None for key in ("spanId", "traceId"))
    filtered = _attributes({"attributes": exemplar.get("filteredAttributes", ())})
    return sdk.Exemplar(filtered, _number(exemplar), _whole(exemplar["timeUnixNano"]), *ids)


def _span(span: Json, resource: Resource, scope: InstrumentationScope) -> ReadableSpan:
    status = span.get("status", {})
    code = trace.StatusCode(status.get("code", 0))
    return ReadableSpan(
        str(span["name"]),
        _context(span, "spanId"),
        _context(span, "parentSpanId") if span.get("parentSpanId") else None,
        resource,
        _attributes(span),
        [Event(str(e["name"]), _attributes(e), _whole(e["timeUnixNano"])) for e in span.get("events", ())],
        [trace.Link(_context(link, "spanId"), _attributes(link)) for link in span.get("links", ())],
        trace.SpanKind(max(span.get("kind", 1), 1) - 1),
        status=trace.Status(code, status.get("message") if code is trace.StatusCode.ERROR else None),
        start_time=_whole(span["startTimeUnixNano"]),
        end_time=_whole(span["endTimeUnixNano"]),
        instrumentation_scope=scope,
    )


def _context(holder: Json, key: str) -> trace.SpanContext:
    trace_id, span_id = int(holder["traceId"], 16), int(holder[key], 16)
    if not (0 < trace_id < 2**128 and 0 < span_id < 2**64):
        raise ValueError("an id is out of range")
    state = trace.TraceState.from_header([holder["traceState"]]) if "traceState" in holder else None
    return trace.SpanContext(trace_id, span_id, False, trace.TraceFlags(trace.TraceFlags.SAMPLED), state)


def _resource(group: Json) -> Resource:
    return Resource(_attributes(group.get("resource", {})))


def _scope(group: Json) -> InstrumentationScope:
    scope = group.get("scope", {})
    return InstrumentationScope(str(scope.get("name", "")), str(scope.get("version", "")))


def _attributes(holder: Json) -> Json:
    pairs = ((str(pair["key"]), any_value(pair["value"])) for pair in holder.get("attributes", ()))
    return {key: value for key, value in pairs if value is not None}


def any_value(encoded: Json) -> Any:
    """A number that is not finite stays the string that it was stored as: Jaeger could not show it."""
    if not encoded:
        return None
    kind, value = next(iter(encoded.items()))
    if kind == "intValue":
        return int(value)
    if kind == "arrayValue":
        return [any_value(item) for item in value.get("values", ())]
    plain = isinstance(value, bool | int) or (isinstance(value, float) and math.isfinite(value))
    return value if plain else str(value)


def _number(holder: Json) -> float:
    return int(holder["asInt"]) if "asInt" in holder else float(holder["asDouble"])


def _whole(value: Any) -> int:
    if not 0 <= (number := int(value)) < 2**64:
        raise ValueError(f"{number} is out of range")
    return number
