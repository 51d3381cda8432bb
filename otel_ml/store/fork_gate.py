"""Keep a fork from landing in the middle of a set-up on another thread.

A set-up imports modules or initialises OpenSSL, under locks that a child would inherit held. Any child
that then used `ssl`, such as a data loader's worker, would hang.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

# Its fork hooks come in a pair. Were they added while a fork waits here, only the second would run, and fail.
with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
    import concurrent.futures.thread  # noqa: F401

# A set-up that takes longer is waiting for the network, and there it holds no lock.
_PATIENCE = 2.0


class Gate:
    """Make them at import: the fork hooks of one cannot be removed."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._acquire, after_in_parent=self._release, after_in_child=self._reset
            )

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        self._deadline = time.monotonic() + _PATIENCE
        self._acquire()
        try:
            yield
        finally:
            self._release()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._deadline = 0.0

    def _acquire(self) -> None:
        self._lock.acquire(timeout=max(0.0, self._deadline - time.monotonic()))

    def _release(self) -> None:
        with contextlib.suppress(RuntimeError):  # Patience ran out, so it was never ours.
            self._lock.release()


closed = Gate().closed
