"""The time budget: how often each kind of detail can be afforded."""

from __future__ import annotations

import time
from collections.abc import Callable

from otel_ml import _cost
from otel_ml.telemetry.stamps import now

_MILLISECOND = 1_000_000
_MAX_INTERVAL = 2**40


class Pace:
    """The interval at which something may be done, so that it takes no more than `share` of step time.

    Intervals are `base` times a power of two, so ranks that choose differently still have steps in common.
    The first `grace` nanoseconds are free: nobody notices them, and short runs keep their full detail.
    """

    def __init__(self, *, base: int, share: float, grace: int, guess: int) -> None:
        self._base, self._share, self._grace = base, share, grace
        self.spent = 0
        self._recent_cost, self._recent_count = float(guess), 1.0

    def charge(self, nanoseconds: int) -> None:
        _cost.add(nanoseconds)
        self.spent += nanoseconds
        self._recent_cost += nanoseconds

    def count(self, times: int) -> None:
        # What happened long ago fades, and with it the cost of doing something for the first time.
        self._recent_cost *= 0.8
        self._recent_count = self._recent_count * 0.8 + times

    @property
    def cost(self) -> float:
        return max(self._recent_cost / self._recent_count, 1.0)

    @property
    def free(self) -> int:
        """How many more times fit into the grace."""
        return max(int((self._grace - self.spent) / self.cost), 0)

    def interval(self, step_time: float, at_most: int = _MAX_INTERVAL) -> int:
        interval = self._base
        while interval * step_time * self._share < self.cost and interval * 2 <= at_most:
            interval *= 2
        return interval


class Allowance:
    """A rate limit that permits a burst."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._left, self._at = float(burst), now()

    def take(self, wanted: int) -> int:
        at = now()
        earned = max(at - self._at, 0) / 1e9 * self._per_second
        self._left, self._at = min(self._left + earned, self._burst), at
        granted = min(wanted, int(self._left))
        self._left -= granted
        return granted


class _Contention:
    """Steps look longer when other programs take the core, but we may not spend more because of it."""

    def __init__(self) -> None:
        self._at, self._waited = time.monotonic_ns(), _run_queue_wait()
        self._own_share = 1.0

    def own_share(self) -> float:
        at = time.monotonic_ns()
        if at - self._at > 500 * _MILLISECOND:
            waited = _run_queue_wait()
            self._own_share = min(max(1 - (waited - self._waited) / (at - self._at), 0.05), 1.0)
            self._at, self._waited = at, waited
        return self._own_share


def _run_queue_wait() -> int:
    """Nanoseconds that the main thread has been ready to run with no core, where the system tells."""
    try:
        with open("/proc/self/schedstat", "rb", buffering=0) as file:
            return int(file.read(100).split()[1])
    except (OSError, ValueError, IndexError):
        return 0


SUMMARY_INTERVAL = 100


class Budget:
    """Together the shares come to 0.3% of step time, which leaves the rest of 1% to the hot path."""

    def __init__(self, *, unlimited: bool = False) -> None:
        """If it is `unlimited`, the grace never runs out, and the machine's load is not looked at."""
        unit = 10**15 if unlimited else _MILLISECOND
        self.traces = Pace(base=1, share=0.0006, grace=10 * unit, guess=300_000)
        self.points = Pace(base=1, share=0.0002, grace=4 * unit, guess=30_000)
        self.summaries = Pace(base=SUMMARY_INTERVAL, share=0.0022, grace=40 * unit, guess=_MILLISECOND)
        self.failed_steps = Allowance(burst=20, per_second=0.1)
        self.slow_steps = Allowance(burst=10, per_second=0.1)
        self.own_share: Callable[[], float] = (lambda: 1.0) if unlimited else _Contention().own_share
