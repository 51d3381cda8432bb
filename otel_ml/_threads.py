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

    def run(self) -> None:
        if threading.get_native_id() == self._made_on:  # Under gevent this is no thread.
            super().run()
            return
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, _blocked())
        with _cost.own_thread():
            super().run()


@cache
def _blocked() -> set[signal.Signals]:
    return signal.valid_signals() - {getattr(signal, name) for name in _OF_A_CRASH}
