"""Bucket counts in the forms that they are written in: by the C module if it was compiled, else in Python."""

try:
    from otel_ml.store._counts import narrowest, quoted, varints
except ImportError:
    from otel_ml.store._counts_python import narrowest, quoted, varints

__all__ = ["narrowest", "quoted", "varints"]
