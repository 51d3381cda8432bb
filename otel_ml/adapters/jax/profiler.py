"""JAX's profiler."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import jax

from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.jax import private
from otel_ml.adapters.xplane import XPlaneProfiler


class Profiler(XPlaneProfiler):
    def __init__(self, adapter: BaseAdapter) -> None:
        super().__init__()
        state = private.profiler_state()
        if not hasattr(state, "profile_session"):
            adapter.missing("_profile_state", "its profiles get no step markers")
        self.running = partial(getattr, state, "profile_session", None)

    def has_computed(self) -> bool:
        """Many JAX programs import TensorFlow too, for their data."""
        return private.has_computed()

    def trace(self, name: str, **metadata: int) -> Any:
        return jax.profiler.TraceAnnotation(name, **metadata)

    def starters(self) -> list[tuple[object, str]]:
        return [(jax.profiler, "start_trace"), (private.profiler_module(), "start_trace")]

    def start(self, folder: Path) -> None:
        jax.profiler.start_trace(str(folder))

    def stop(self, folder: Path) -> Path:
        jax.profiler.stop_trace()
        return self.output(folder)
