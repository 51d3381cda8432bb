"""Share work that runs without the GIL between cores. No thread outlives the call that starts it."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from otel_ml._threads import Background

Job = TypeVar("Job")
Result = TypeVar("Result")

MOST_CORES = 4  # More would only wait for memory.


class _Borrowed(threading.local):
    nanoseconds = 0


_borrowed = _Borrowed()


def cpu_time_ns() -> int:
    """This thread's, with that of the threads which have helped it to summarise."""
    return time.thread_time_ns() + _borrowed.nanoseconds


def allowed() -> int:
    """No more than the program lets its own arithmetic use."""
    present = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [MOST_CORES, present]
    if (of_torch := getattr(sys.modules.get("torch"), "get_num_threads", None)) is not None:
        limits.append(of_torch())
    else:
        with suppress(ValueError):
            limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    return max(min(limits), 1)


def share(work: Callable[[Job], Result], jobs: Sequence[Job], cores: int, owner: object) -> list[Result]:
    """The jobs' results. `owner` is kept until all work has stopped, even if the caller is interrupted."""
    waiting, spent = deque(enumerate(jobs)), []
    results: dict[int, Result] = {}

    def work_off() -> None:
        with suppress(IndexError):
            while True:
                place, job = waiting.popleft()
                results[place] = work(job)

    def assist(_: object) -> None:
        started = time.thread_time_ns()
        with suppress(Exception):  # The caller does that job again, and so meets the error itself.
            work_off()
        spent.append(time.thread_time_ns() - started)

    helpers = []
    try:
        with suppress(RuntimeError):  # No thread can start while the interpreter exits.
            for _ in range(min(cores, len(jobs)) - 1):
                helper = Background("otel-ml summaries", assist, owner)
                helper.start()
                helpers.append(helper)
        work_off()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
        _borrowed.nanoseconds += sum(spent)
    return [results[place] if place in results else work(job) for place, job in enumerate(jobs)]
