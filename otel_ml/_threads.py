"""Our own threads."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from functools import cache

from otel_ml import _cost

_OF_A_CRASH = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP")


class Background(threading.Thread):
    """It keeps no process alive, and takes no signal: one that the program blocks must stay pending."""

    def __init__(self, name: str, target: Callable[..., object], *arguments: object) -> None:
        super().__init__(target=target, args=arguments, name=name, daemon=True)
        self._made_on = threading.get_native_id()
        # Only for a greenlet. If gevent patched `threading` after our import, `Thread` misses its end.
        self._greenlet_ended: threading.Event | None = None

    def is_alive(self) -> bool:
        return not (self._greenlet_ended and self._greenlet_ended.is_set()) and super().is_alive()

    def join(self, timeout: float | None = None) -> None:
        if self._greenlet_ended is None:
            super().join(timeout)
        else:
            self._greenlet_ended.wait(timeout)

    def run(self) -> None:
        if threading.get_native_id() == self._made_on:  # Under gevent this is no thread.
            self._greenlet_ended = threading.Event()
            try:
                super().run()
            finally:
                self._greenlet_ended.set()
            return
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, _blocked())
        with _cost.own_thread():
            super().run()


@cache
def _blocked() -> set[signal.Signals]:
    return signal.valid_signals() - {getattr(signal, name) for name in _OF_A_CRASH}
