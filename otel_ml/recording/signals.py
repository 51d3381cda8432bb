"""A signal has two handlers: the system's, in C, and one in Python's own table, which the first may call.

`signal.signal` sets both. Here they are set apart, so that what a C library or `siginterrupt` did is kept.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FrameType
from typing import Any

DEFAULT = int(signal.SIG_DFL)

# The private module that every call of `signal.signal` and `signal.getsignal` goes through.
core: Any = import_module("_signal")
set_both, in_table = core.signal, core.getsignal

try:
    import ctypes

    _get = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    _set = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(
        ("PyOS_setsig", ctypes.pythonapi)
    )
    _sigaction = ctypes.PyDLL(None).sigaction
    _Action = ctypes.c_size_t * 64  # Room for any system's `struct sigaction`, which is only handed back.
    SUPPORTED = True
except (ImportError, OSError, AttributeError, TypeError):  # Windows, or a Python linked statically.
    SUPPORTED = False


def on_main_thread() -> bool:
    """Only there can the table be changed, and only there do its handlers run."""
    return threading.current_thread() is threading.main_thread()


def in_system(number: int) -> int:
    """The address of the system's handler, or DEFAULT."""
    return int(_get(number))


def set_in_system(number: int, address: int) -> None:
    _set(number, address)


def set_in_table(number: int, handler: object) -> int:
    """Returns the address of the system's handler that Python would have set with it."""
    if not SUPPORTED:
        set_both(number, handler)
        return DEFAULT
    action = _Action()
    _sigaction(int(number), None, action)
    try:
        set_both(number, handler)
        return in_system(number)
    finally:
        _sigaction(int(number), action, None)


class _Postponed:
    """Stands in for a handler. The second signal goes through, for a user who will not wait."""

    def __init__(self, number: int, handler: Any) -> None:
        self.number, self.handler = number, handler
        self.holding, self.came = True, False
        self._frame: FrameType | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.holding and not (self.came and number == signal.SIGINT):
            self.came, self._frame = True, frame
        else:
            self.came = False
            self.handler(number, frame)

    def release(self) -> None:
        self.holding = False
        if in_table(self.number) is self:
            set_in_table(self.number, self.handler)
        if self.came:
            self.handler(self.number, self._frame)


@contextmanager
def postponed() -> Iterator[None]:
    """Ctrl-C and SIGTERM take effect after the block, so that they cannot leave its work half done."""
    if not on_main_thread():
        yield
        return
    interrupt, terminate = (_Postponed(int(n), in_table(n)) for n in (signal.SIGINT, signal.SIGTERM))
    try:
        for each in (interrupt, terminate):
            if callable(each.handler) and not is_postponed(each.number):
                set_in_table(each.number, each)
        yield
    finally:
        try:
            terminate.release()
        finally:
            interrupt.release()


def is_postponed(number: int) -> bool:
    """From any thread."""
    return getattr(in_table(number), "holding", False) is True


def _after_fork() -> None:
    """The thread that would have ended the block may be gone."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if isinstance(stand_in := in_table(number), _Postponed):
            stand_in.came = False
            stand_in.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
