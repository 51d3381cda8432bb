"""A bounded queue of I/O, and the thread that works it off. Each destination has its own."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from otel_ml._faults import contain, warn_once
from otel_ml._threads import Background

_LAST_PAUSE = 0.4

Charge = Callable[[int], None]  # Is told the CPU time that something took.


@dataclass(eq=False, slots=True)
class _Job:
    run: Callable[[], object]
    items: int
    size: int
    charge: Charge | None
    precious: bool


class Outbox:
    """Runs jobs in order. When it is full the oldest is dropped, but a `precious` job's caller waits.

    A job that raises has failed, and its items count as dropped.
    """

    def __init__(self, name: str, capacity: int) -> None:
        self.name = name
        self.dropped = 0
        self.precious_dropped = 0  # Jobs that failed, or were given up at the end.
        self._capacity = capacity
        self._jobs: deque[_Job] = deque()
        self._running: _Job | None = None
        self._size = {False: 0, True: 0}  # Precious jobs have a capacity of their own.
        self._closed = False
        self._deadline: float | None = None
        self._changed = threading.Condition()
        self.thread = Background(f"otel-ml {name}", self._work)
        with suppress(RuntimeError):  # No thread can start while the interpreter exits. `put` copes.
            self.thread.start()

    def put(
        self,
        run: Callable[[], object],
        *,
        items: int = 1,
        size: int | None = None,
        charge: Charge | None = None,
        precious: bool = False,
    ) -> None:
        """`size` counts against the capacity, and is `items` unless given."""
        job = _Job(run, items, items if size is None else size, charge, precious)
        if not self.thread.is_alive():
            self.hurry(time.monotonic())  # The caller cannot be kept waiting for another try.
            self._run(job)
            return
        with self._changed:
            while self._size[precious] + job.size > self._capacity and (oldest := self._oldest(precious)):
                if precious:
                    warn_once(
                        (self, "waits"),
                        f"{self.name} is slower than the run, which now waits so that no raw tensor is lost",
                    )
                    self._changed.wait()
                else:
                    warn_once(self, f"{self.name} cannot keep up; the oldest telemetry for it is dropped")
                    self._jobs.remove(oldest)
                    self._drop(oldest)
            self._jobs.append(job)
            self._size[precious] += job.size
            self._changed.notify_all()

    def wait(self, deadline: float | None = None) -> bool:
        """Wait until all is done, or until `deadline` by `time.monotonic`."""
        with self._changed:
            timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
            return self._changed.wait_for(lambda: not self._jobs and self._running is None, timeout)

    def wait_while_it_moves(self, patience: float) -> bool:
        """Until all is done, or a job has taken `patience` seconds and one more for each megabyte."""
        with self._changed:
            while job := self._running or next(iter(self._jobs), None):
                if not self._changed.wait(patience + job.size / 1e6):
                    return False
            return True

    def pause(self, seconds: float) -> bool:
        """For a job that will try again. A deadline cuts the wait short; False if it leaves no time."""
        with self._changed:
            if self._deadline is None:
                self._changed.wait_for(lambda: self._deadline is not None, seconds)
                return True
            if self._closed or time.monotonic() + _LAST_PAUSE >= self._deadline:
                return False
        time.sleep(min(seconds, _LAST_PAUSE))
        return True

    def count_dropped(self, items: int) -> None:
        with self._changed:
            self.dropped += 0 if self._closed else items  # Closing has counted the whole job.

    def hurry(self, deadline: float) -> None:
        with self._changed:
            self._deadline = deadline
            self._changed.notify_all()

    def close(self, deadline: float | None = None) -> bool:
        """Give up on whatever is left at the deadline. True if nothing was."""
        done = self.wait(deadline)
        with self._changed:
            self._closed = True
            while self._jobs:
                self._drop(self._jobs.popleft())
            if self._running is not None:
                self._count(self._running)
            self._changed.notify_all()
        if done and self.thread.is_alive():
            self.thread.join()
        return done

    def _oldest(self, precious: bool) -> _Job | None:
        return next((job for job in self._jobs if job.precious == precious), None)

    def _drop(self, job: _Job) -> None:
        self._size[job.precious] -= job.size
        self._count(job)

    def _count(self, job: _Job) -> None:
        if job.precious:
            self.precious_dropped += 1
        else:
            self.dropped += job.items

    def _work(self) -> None:
        while self._next():
            with suppress(Exception):  # Raised only in tests, which have noted it by now.
                self._run(self._running)

    def _next(self) -> bool:
        with self._changed:
            if self._running is not None:
                self._size[self._running.precious] -= self._running.size
                self._running = None
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._jobs or self._closed)
            self._running = self._jobs.popleft() if self._jobs else None
            return self._running is not None

    def _run(self, job: _Job | None) -> None:
        assert job is not None
        started = time.thread_time_ns()
        delivered = False
        try:
            job.run()
            delivered = True
        except OSError as error:
            warn_once((self, "failed"), f"cannot write to {self.name}: {error}")
        except Exception as error:
            contain(error, f"writing to {self.name}")
        finally:
            with self._changed:
                if not (delivered or self._closed):  # Closing has counted it.
                    self._count(job)
            if job.charge is not None:
                job.charge(time.thread_time_ns() - started)
