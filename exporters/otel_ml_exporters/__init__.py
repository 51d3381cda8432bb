"""OpenTelemetry exporters that write an otel-ml run folder, which is also one of smdebug's."""

from otel_ml_exporters._exporters import CollectionMetricExporter, CollectionSpanExporter

__all__ = ["CollectionMetricExporter", "CollectionSpanExporter"]
