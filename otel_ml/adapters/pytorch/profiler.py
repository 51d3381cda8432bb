"""`torch.profiler`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.pytorch import private
from otel_ml.recording import profiling
from otel_ml.recording.profiling import Close
from otel_ml.telemetry import names


class Profiler(profiling.Profiler):
    file = "profiles/{steps}/{worker}.pt.trace.json"

    def __init__(self, adapter: BaseAdapter) -> None:
        self.running = private.profiler_is_running
        self._patches = adapter.patches
        self._open: list[Any] = []
        self._guarded = False
        self._own: Any = None
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()
        if adapter.run.profiling.asked_for:
            self._tell("start", self._started.add)
            self._tell("stop", self._started.discard)

    def mark_step(self, mode: str, number: int) -> Close:
        return self.mark_phase(f"{names.step_span(mode)} {number}")  # A trace shows no arguments.

    def mark_phase(self, name: str) -> Close:
        if not self._guard():
            return lambda counts: None
        marker = torch.profiler.record_function(name)
        marker.__enter__()
        self._open.append(marker)
        return lambda counts: self._close(marker)

    def starters(self) -> list[tuple[object, str]]:
        return [(torch.profiler.profile, "start"), private.profiler_start()]

    def is_taken(self) -> bool:
        """One with a schedule does not count as running while it waits or warms up."""
        return bool(self._started or self.running())

    def start(self, folder: Path) -> None:
        self._own = torch.profiler.profile()
        self._own.start()

    def stop(self, folder: Path) -> Path:
        own, self._own = self._own, None
        own.stop()
        own.export_chrome_trace(str(folder / "trace.json"))
        return folder / "trace.json"

    def _tell(self, name: str, listener: Callable[[Any], None]) -> None:
        original = getattr(torch.profiler.profile, name)

        @functools.wraps(original)
        def wrapper(profile: Any, /, *args: Any, **kwargs: Any) -> Any:
            listener(profile)
            return original(profile, *args, **kwargs)

        self._patches.replace(torch.profiler.profile, name, wrapper)

    def _close(self, marker: Any) -> None:
        if marker in self._open:
            self._open.remove(marker)
            marker.__exit__(None, None, None)

    def _guard(self) -> bool:
        """A marker that outlives its profile writes to freed memory, so all are closed before that ends."""
        if not self._guarded and (stop := private.profiler_stop()) is not None:
            self._guarded = True
            for owner, name in (stop, (torch.profiler.profile, "step")):
                self._patches.replace(owner, name, self._closing_first(getattr(owner, name)))
            self._patches.on_undo(self._close_all)
        return self._guarded and self._patches.active

    def _closing_first(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._close_all()
            return original(*args, **kwargs)

        return wrapper

    def _close_all(self) -> None:
        for marker in self._open[::-1]:
            self._close(marker)
