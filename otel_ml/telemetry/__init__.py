"""Batches of steps become OpenTelemetry spans and metric points."""

from otel_ml.telemetry import limits

limits.let_sdk_import()
