"""Leave out what a recorder has written to the folder itself, and also gave to the user's providers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from opentelemetry.sdk.metrics.export import MetricsData, ScopeMetrics
from opentelemetry.sdk.trace import ReadableSpan

from otel_ml.telemetry import names


def other_spans(spans: Sequence[ReadableSpan], runs: Set[str]) -> list[ReadableSpan]:
    return [
        span
        for span in spans
        if getattr(span.instrumentation_scope, "name", None) != names.SCOPE or not _of(runs, span.attributes)
    ]


def other_metrics(data: MetricsData, runs: Set[str]) -> MetricsData | None:
    groups = []
    for group in data.resource_metrics:
        scopes = [_others_in(scope, runs) for scope in group.scope_metrics]
        if scopes := [scope for scope in scopes if scope.metrics]:
            groups.append(replace(group, scope_metrics=scopes))
    return MetricsData(groups) if groups else None


def _others_in(scope: ScopeMetrics, runs: Set[str]) -> ScopeMetrics:
    if scope.scope.name != names.SCOPE:
        return scope
    metrics = []
    for metric in scope.metrics:
        data: Any = metric.data
        if points := [point for point in data.data_points if not _of(runs, point.attributes)]:
            metrics.append(replace(metric, data=replace(data, data_points=points)))
    return replace(scope, metrics=metrics)


def _of(runs: Set[str], attributes: Mapping[str, Any] | None) -> bool:
    run_id = (attributes or {}).get(names.RUN_ID)
    return run_id is None or run_id in runs  # A View may have dropped the attribute.
