"""Time spent waiting for other ranks.

A wait is laid over whichever step turns out to hold it. So it moves no step's bounds, and an adapter can
report one from anywhere, without knowing what the loop is doing.
"""

from __future__ import annotations

import threading
from bisect import bisect_left

from otel_ml.telemetry.stamps import WAIT
from otel_ml.telemetry.step import Step

_MOST = 2**16  # That wait for their steps to be finished,
_MOST_PASSED_OVER = 1024  # and that lie before a finished one: in a step around it, or else in none.


class Waits:
    def __init__(self) -> None:
        self.ended: list[tuple[int, int]] = []  # Each one's start and end, in order.
        self.under_way = False
        self._lock = threading.Lock()

    def add(self, start: int, end: int) -> None:
        self.ended.append((start, end))
        if len(self.ended) > _MOST:
            with self._lock:
                del self.ended[: _MOST // 2]

    def lay_over(self, step: Step) -> None:
        with self._lock:
            ended = self.ended
            first, last = bisect_left(ended, (step.start,)), bisect_left(ended, (step.end,))
            own = ended[first:last]
            del ended[first:last]
            if first > _MOST_PASSED_OVER:
                del ended[: first // 2]
        for start, end in own:
            step.stamp(WAIT, start, end)
