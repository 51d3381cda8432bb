"""TensorFlow's profiler."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.xplane import XPlaneProfiler


class Profiler(XPlaneProfiler):
    def __init__(self, adapter: BaseAdapter) -> None:
        super().__init__()
        private = sys.modules.get("tensorflow.python.profiler.trace")
        enabled = getattr(private, "enabled", None)
        if enabled is None:
            adapter.missing("profiler.trace.enabled", "its profiles get no step markers")
        # A function today, and a flag in 2.15.
        self.running = enabled if callable(enabled) else partial(getattr, private, "enabled", False)

    def trace(self, name: str, **metadata: int) -> Any:
        return tf.profiler.experimental.Trace(name, **metadata)

    def starters(self) -> list[tuple[object, str]]:
        inner = sys.modules.get("tensorflow.python.profiler.profiler_v2")
        return [(tf.profiler.experimental, "start"), (inner, "start")]

    def start(self, folder: Path) -> None:
        tf.profiler.experimental.start(str(folder))

    def stop(self, folder: Path) -> Path:
        tf.profiler.experimental.stop()
        return self.output(folder)
