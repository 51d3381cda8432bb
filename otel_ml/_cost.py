"""The CPU time that we take from the process.

Our threads, our batches and our summaries are measured whole. A hook takes less time than the clock does, so
one call in `_PERIOD` is timed and stands for the rest. What we do to the program's caches cannot be seen.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter_ns as now
from time import thread_time_ns
from typing import Any

_PERIOD = 251  # A prime, so that each call of a step has its turn.
_LONGEST_HOOK = 300_000  # What takes longer was interrupted or is no ordinary call, and stands for none.


class _Thread(threading.local):
    measuring = False
    spent = 0


_thread = _Thread()
_spent = 0
_clocks: set[int] = set()  # Of our threads that are alive.

is_sampled: Callable[[], bool] = itertools.cycle([*[False] * (_PERIOD - 1), True]).__next__


def total() -> int:
    """Nanoseconds so far. Only differences mean anything."""
    spent = _spent
    for clock in _clocks.copy():
        with suppress(OSError):  # It has just ended.
            spent += time.clock_gettime_ns(clock)
    return spent


def add(nanoseconds: int) -> None:
    """Work that this thread has just done, unless that is being measured anyway."""
    global _spent
    if not _thread.measuring:
        _spent += nanoseconds
        _thread.spent += nanoseconds


@contextmanager
def measured() -> Iterator[None]:
    started, before = thread_time_ns(), _thread.measuring
    try:
        _thread.measuring = True
        yield
    finally:
        _thread.measuring = before
        add(thread_time_ns() - started)


@contextmanager
def own_thread() -> Iterator[None]:
    """Around its whole life. Where it has no clock that others can read, only its `measured` parts count."""
    if not hasattr(time, "pthread_getcpuclockid"):
        yield
        return
    with measured():
        _clocks.add(clock := time.pthread_getcpuclockid(threading.get_ident()))
        try:
            yield
        finally:
            _clocks.discard(clock)


class Stopwatch:
    """Times a hook that `is_sampled`, from now until `stop`. The hook calls this in place of `original`."""

    def __init__(self, original: Callable[..., Any] = int) -> None:
        self._others = _thread.spent  # If this grows, the hook has done work that is measured whole.
        self._original: Callable[..., Any] = int
        for _ in range(2):  # Once to warm it, and once to learn what the timing itself takes.
            self._own = -now()
            self()
            self._own += now()
        self._original, self._own = original, -self._own - now()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._own += now()
        try:
            return self._original(*args, **kwargs)
        finally:
            self._own -= now()

    def stop(self, at: int = 0) -> None:
        """The way here can take longer than the hook, so that may pass the time that it ended."""
        own = self._own + (at or now())
        if own < _LONGEST_HOOK and _thread.spent == self._others:
            add(max(own, 0) * _PERIOD)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clocks.clear)
