"""The GPU tests and benchmark. They need only torch, NumPy and the OpenTelemetry SDK."""
