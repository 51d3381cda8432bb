"""Frameworks' profilers line up with our steps."""

from __future__ import annotations

from otel_ml.telemetry.step import Step


class Profiling:
    def step_begins(self, step: Step, profiler: str | None, *, marks: bool = True) -> None:
        pass
