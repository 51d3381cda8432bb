"""A clock that moves only when it is told to, and how it takes the place of the real one."""

from __future__ import annotations

import math
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from otel_ml._threads import Background
from otel_ml.telemetry import stamps

RESOLUTION = 10_000  # Nanoseconds. It leaves room for as many readings within one step or call.
_START = 10**12  # Not 0, which stands for a time that has not come.


class _Reading(int):
    def __sub__(self, earlier: int) -> int:
        passed = int(self) - earlier
        return passed - passed % RESOLUTION if isinstance(earlier, _Reading) and passed > 0 else passed


class Clock:
    """Recording tells what came first by the time, so each reading is a nanosecond after the last.

    Those nanoseconds never show. `elapsed` takes them out of a time, and `RESOLUTION` out of a duration.
    """

    def __init__(self) -> None:
        self._now = _START
        self._moved_at, self._elapsed = [_START], [0]
        self._lock = threading.RLock()  # The garbage collector may end a step amid a reading.

    def read(self) -> int:
        if isinstance(threading.current_thread(), Background):  # It serves a run that was set aside.
            return time.perf_counter_ns()
        with self._lock:
            self._now += 1
            return _Reading(self._now)

    def advance(self, seconds: float) -> None:
        if not 0 <= seconds < math.inf:
            raise ValueError(f"advance takes a number of seconds, 0 or more, not {seconds!r}")
        nanoseconds = round(seconds * 1e9 / RESOLUTION) * RESOLUTION
        with self._lock:
            self._now += nanoseconds + 1
            self._moved_at.append(self._now)
            self._elapsed.append(self._elapsed[-1] + nanoseconds)

    def elapsed(self, reading: int) -> int:
        """The nanoseconds by which it had been advanced at that reading."""
        return self._elapsed[max(bisect_right(self._moved_at, reading) - 1, 0)]

    @contextmanager
    def installed(self) -> Iterator[None]:
        before, read = stamps.now, self.read
        _rebind(before, read)
        try:
            yield
        finally:
            _rebind(read, before)


def _rebind(old: Callable[[], int], new: Callable[[], int]) -> None:
    """Each module holds `now` by name, since any indirection would slow the hot path of every real run."""
    modules: dict[str, Any] = sys.modules.copy()
    for name, module in modules.items():
        # The underscored modules measure what we cost, for which only the real clock will do.
        records = name.startswith("otel_ml.") and not name.startswith("otel_ml._")
        if records and getattr(module, "now", None) is old:
            module.now = new
