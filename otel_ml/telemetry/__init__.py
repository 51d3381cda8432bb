"""Batches of steps become OpenTelemetry spans and metric points."""
