"""Spans and points as an exporter takes them, and roughly how many bytes each becomes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics, ScopeMetrics
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_ml._version import __version__
from otel_ml.telemetry import names
from otel_ml.telemetry.aggregation import Point, as_metrics
from otel_ml.telemetry.views import Stream

SCOPE = InstrumentationScope(names.SCOPE, __version__)


def metrics_data(resource: Resource, points: Iterable[tuple[Stream, Point]]) -> MetricsData:
    by_scope: dict[InstrumentationScope | None, list[tuple[Stream, Point]]] = {}
    for each in points:
        by_scope.setdefault(each[0].scope, []).append(each)
    scopes = [ScopeMetrics(scope or SCOPE, as_metrics(group), "") for scope, group in by_scope.items()]
    return MetricsData([ResourceMetrics(resource, scopes, "")])


def weigh_span(span: ReadableSpan) -> int:
    return (
        80 + len(span.name) + _weigh(span.attributes) + sum(_weigh(each.attributes) for each in span.events)
    )


def weigh_point(item: tuple[Stream, Any]) -> int:
    stream, point = item
    attributes = point.attributes
    if attributes.weight is None:
        attributes.weight = 40 + len(str(attributes))
    if stream.form == "exponential":
        return attributes.weight + 3 * (len(point.positive.bucket_counts) + len(point.negative.bucket_counts))  # type: ignore[no-any-return]
    return attributes.weight + 24 * len(stream.bounds)  # type: ignore[no-any-return]


def _weigh(attributes: Mapping[str, Any] | None) -> int:
    return sum(8 + len(key) + len(str(value)) for key, value in (attributes or {}).items())
