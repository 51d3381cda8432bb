"""Turn a stored run back into spans and points."""

from otel_ml.telemetry import limits

limits.let_sdk_import()
