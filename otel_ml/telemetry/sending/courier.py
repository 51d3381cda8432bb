"""Deliver one batch: cut to size, tried again while that may help, and with one warning if it does not."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from otel_ml._faults import warn_once
from otel_ml._forks import unanswered
from otel_ml.store.fork_gate import Gate
from otel_ml.telemetry.sending.answers import Answer, Cause
from otel_ml.telemetry.sending.stock import Link

MAX_BYTES = 2**20  # gRPC refuses a request over 4 MiB, and `weigh` only estimates.
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0
PATIENCE = 300.0  # Seconds for which one batch is tried.
REST = 60.0  # After an answer that says the set-up is wrong, nothing is tried for this long; then twice that.

_GATES = {"traces": Gate(), "metrics": Gate()}  # One each, so that neither waits for the other's backend.


class Courier:
    """`pause` waits between tries, and returns False if there is no time for another."""

    def __init__(
        self,
        link: Link,
        package: Callable[[Any], object],
        weigh: Callable[[Sequence[Any]], int],
        pause: Callable[[float], bool],
    ) -> None:
        self.link, self.package, self._weigh, self._pause = link, package, weigh, pause
        self.patience = PATIENCE
        self.delivered = False
        self.trouble: Answer | None = None  # The latest answer that was not a good one.
        self._max_bytes = MAX_BYTES
        self._tried = False
        self._rest, self._rests_until = REST, 0.0

    @property
    def unwanted(self) -> bool:
        """The backend takes only the other signal, as Jaeger and Prometheus do, so nothing counts as lost."""
        return (
            not self.delivered
            and self.trouble is not None
            and self.trouble.cause in (Cause.PATH, Cause.SIGNAL)
        )

    def deliver(self, items: Sequence[Any]) -> int:
        """Returns how many were not taken."""
        if time.monotonic() < self._rests_until:
            return len(items)
        weight = self._weigh(items)
        if weight <= self._max_bytes or len(items) == 1:
            answer = self._insist(self.package(items))
            if answer.cause is not Cause.TOO_LARGE or len(items) == 1:
                return self._conclude(answer, len(items))
            self._max_bytes = weight // 2
        half = len(items) // 2
        return self.deliver(items[:half]) + self.deliver(items[half:])

    def complain(self, answer: Answer) -> None:
        """Once for each destination, whichever signal meets it first; and again for a new kind of trouble."""
        assert answer.cause is not None
        link, self.trouble = self.link, answer
        if answer.cause.transient:
            unanswered.add(link.name)
        message = f"cannot send {link.signal} to {link.address}: {answer.explain(link.signal)}"
        kind = answer.cause if answer.cause.about_data else "outage" if self.delivered else "set-up"
        warn_once((link.name, kind), message)

    def _insist(self, data: object) -> Answer:
        deadline, pause = time.monotonic() + self.patience, FIRST_PAUSE
        while True:
            with nullcontext() if self._tried and self.link.fork_safe else _GATES[self.link.signal].closed():
                self._tried = True
                answer = self.link.send(data)
            if answer.cause is None or not answer.cause.transient:
                return answer
            if pause > FIRST_PAUSE:  # One failure is common, as when a server has closed an idle connection.
                self.complain(answer)
            wait = max(pause, min(answer.wait, self.patience / 2))
            if time.monotonic() + wait > deadline or not self._pause(wait):
                return answer
            pause = min(2 * pause, LONGEST_PAUSE)

    def _conclude(self, answer: Answer, items: int) -> int:
        if answer.cause is None or answer.cause is Cause.IN_PART:
            self.delivered, self._rest = True, REST
            unanswered.discard(self.link.name)
        if answer.cause is None:
            return 0
        self.complain(answer)
        if not (answer.cause.transient or answer.cause.about_data or self.delivered):
            self._rests_until = time.monotonic() + self._rest
            self._rest = min(2 * self._rest, 10 * REST)
        return min(answer.rejected, items) or items
