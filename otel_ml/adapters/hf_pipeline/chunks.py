"""A chunk pipeline's `preprocess` is a generator, whose turns alternate with `forward`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from otel_ml._faults import contain
from otel_ml.adapters.stages.guards import Guard, Guarded
from otel_ml.recording.components import Call, Component, record
from otel_ml.telemetry.stamps import now


class Chunking(Guard):
    """Around the call and then around each turn. They count as one call, as long as all of them together."""

    def __init__(self, component: Component, outer: Call, in_stage: Callable[[], Guard]) -> None:
        self._component, self._outer, self._in_stage = component, outer, in_stage
        self._start, self._spent = now(), 0
        self._begun = self._last = self._counted = False

    def __enter__(self) -> None:
        self._inner = self._in_stage()
        self._inner.__enter__()
        self._resumed = now()

    def __exit__(self, *error: Any) -> None:
        self._spent += now() - self._resumed
        self._inner.__exit__(*error)
        if self._last or error[1] is not None:
            self._count(error[1])

    def returned(self, result: Any) -> Any:
        if self._begun:
            # For a single input, nobody asks for more than the last chunk.
            self._last = isinstance(result, Mapping) and result.get("is_last") is True
            return result
        self._begun = True
        if not isinstance(result, Iterator):
            self._last = True
            return result
        return iter(Guarded(result.__next__, lambda args, kwargs: self), _NEVER)

    def _count(self, error: BaseException | None) -> None:
        if not self._counted:
            self._counted = True
            failed = isinstance(error, Exception) and not isinstance(error, StopIteration)
            kind = type(error).__name__ if failed else None
            try:
                record(self._component, self._start, self._start + self._spent, outer=self._outer, error=kind)
            except Exception as ours:
                contain(ours, "timing a pipeline")


_NEVER = object()
