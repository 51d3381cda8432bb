"""OTLP JSON, written straight from the SDK's objects.

Going through protobuf would cost several times as much, and its JSON has base64 ids where OTLP wants hex.
"""

from otel_ml_exporters._otlp_json.metrics import encode_metrics
from otel_ml_exporters._otlp_json.spans import encode_spans

__all__ = ["encode_metrics", "encode_spans"]
