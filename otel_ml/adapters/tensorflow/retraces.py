"""What `tf.function` traces more than once, and how long that takes."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from otel_ml.adapters.evidence import upcoming_step
from otel_ml.recording.run import Run
from otel_ml.store.notes import RECOMPILE


class Retraces:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def trace_begins(self) -> Callable[[Any], None]:
        """Call the result with the function after its call, which optimises the new graph too."""
        return partial(self._called, upcoming_step(self._run), time.perf_counter())

    def _called(self, place: tuple[str, int] | None, start: float, function: Any) -> None:
        python = function.python_function
        # A `tf.function` made anew in a loop is traced anew. Keras makes one for each model, as it must.
        is_keras = str(getattr(python, "__module__", "")).startswith("keras.")
        key = function if is_keras else getattr(python, "__code__", function)
        count = self._counts[key] = self._counts.get(key, 0) + 1
        if count > 1 and place is not None:
            name = getattr(python, "__qualname__", type(python).__name__).rpartition("<locals>.")[2]
            data = {"compiler": "tf.function", "function": name, "count": count}
            self._run.recorder.note(RECOMPILE, data | {"seconds": time.perf_counter() - start}, *place)
