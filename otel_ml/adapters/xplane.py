"""TensorFlow and JAX share a profiler, and its files."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import Any

from otel_ml.recording.profiling import Close, Profiler


class XPlaneProfiler(Profiler):
    file = "profiles/plugins/profile/{steps}/{worker}.xplane.pb"  # As TensorBoard looks for it.

    def __init__(self) -> None:
        self._abandoned: list[Any] = []

    @abstractmethod
    def trace(self, name: str, **metadata: int) -> Any:
        """A context manager that records an event."""

    def mark_step(self, mode: str, number: int) -> Close:
        return self._open(self.trace(mode, step_num=number, _r=1))

    def mark_phase(self, name: str) -> Close:
        return self._open(self.trace(name))

    def output(self, folder: Path) -> Path:
        return next(folder.rglob("*.xplane.pb"))

    def _open(self, trace: Any) -> Close:
        def close(counts: bool) -> None:
            # An event is recorded when it ends or is freed, so one that was no step must do neither.
            trace.__exit__(None, None, None) if counts else self._abandoned.append(trace)

        trace.__enter__()
        return close
