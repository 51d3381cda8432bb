"""The two exporters."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.metrics import Histogram
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    MetricExporter,
    MetricExportResult,
    MetricsData,
)
from opentelemetry.sdk.metrics.view import Aggregation
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_ml.store.writer import RunWriter
from otel_ml_exporters._otlp_json import encode_metrics, encode_spans
from otel_ml_exporters._outlets import BorrowedWriter, OwnFolder

PathLike = str | os.PathLike[str]


class CollectionSpanExporter(SpanExporter):
    """Writes spans as OTLP JSON lines, and steps with their phases as rows of the step table.

    The folder is `out_dir`, else OTEL_ML_OUT_DIR, else `otel-ml-runs/<run id>`.
    """

    def __init__(self, out_dir: PathLike | None = None, *, _writer: RunWriter | None = None) -> None:
        self._outlet = OwnFolder(out_dir) if _writer is None else BorrowedWriter(_writer)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        written = not spans or self._outlet.write("spans", encode_spans, spans)
        return SpanExportResult.SUCCESS if written else SpanExportResult.FAILURE

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._outlet.flush()

    def shutdown(self) -> None:
        self._outlet.close()


class CollectionMetricExporter(MetricExporter):
    """Writes metrics as OTLP JSON lines, and files their points by step as scalars, reductions and summaries.

    `out_dir` is as for CollectionSpanExporter. Histograms are asked for as deltas, so that a
    step's summary holds that step's values and not the whole run's.
    """

    def __init__(
        self,
        out_dir: PathLike | None = None,
        *,
        _writer: RunWriter | None = None,
        preferred_temporality: dict[type, AggregationTemporality] | None = None,
        preferred_aggregation: dict[type, Aggregation] | None = None,
    ) -> None:
        temporality = {Histogram: AggregationTemporality.DELTA, **(preferred_temporality or {})}
        super().__init__(preferred_temporality=temporality, preferred_aggregation=preferred_aggregation)
        self._outlet = OwnFolder(out_dir) if _writer is None else BorrowedWriter(_writer)

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **_: Any
    ) -> MetricExportResult:
        empty = not any(
            scope.metrics for group in metrics_data.resource_metrics for scope in group.scope_metrics
        )
        written = empty or self._outlet.write("metrics", encode_metrics, metrics_data)
        return MetricExportResult.SUCCESS if written else MetricExportResult.FAILURE

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return self._outlet.flush()

    def shutdown(self, timeout_millis: float = 30_000, **_: Any) -> None:
        self._outlet.close()
