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
from otel_ml.telemetry.aggregation import Point
from otel_ml.telemetry.points import Column, Part, SeriesAttributes, Snapshots, as_metrics, parts_of
from otel_ml.telemetry.views import Stream

SCOPE = InstrumentationScope(names.SCOPE, __version__)


def metrics_data(resource: Resource, points: Iterable[tuple[Stream, Point]]) -> MetricsData:
    by_scope: dict[InstrumentationScope | None, list[Part]] = {}
    for each in parts_of(points):
        by_scope.setdefault(each[0].scope, []).append(each)
    scopes = [ScopeMetrics(scope or SCOPE, as_metrics(group), "") for scope, group in by_scope.items()]
    return MetricsData([ResourceMetrics(resource, scopes, "")])


def weigh_spans(spans: Iterable[ReadableSpan]) -> int:
    return sum(
        80 + len(span.name) + _weigh(span.attributes) + sum(_weigh(each.attributes) for each in span.events)
        for span in spans
    )


def weigh_points(points: Iterable[tuple[Stream, Point]]) -> int:
    weight = 0
    for stream, part in parts_of(points):
        series = part.attributes if isinstance(part, Column) else (part.attributes,)
        weight += sum([each.weight or _weigh_series(each) for each in series])
        if stream.form == "exponential":
            for each in part.values if isinstance(part, Snapshots) else (part,):
                weight += 3 * (len(each.positive.bucket_counts) + len(each.negative.bucket_counts))
        weight += 24 * len(stream.bounds)
    return weight


def _weigh_series(attributes: SeriesAttributes) -> int:
    attributes.weight = 40 + len(str(attributes))
    return attributes.weight


def _weigh(attributes: Mapping[str, Any] | None) -> int:
    return sum(8 + len(key) + len(str(value)) for key, value in (attributes or {}).items())
