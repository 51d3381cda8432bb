"""Hear of SIGTERM in time to save the record, and leave what the signal does to the program as it was.

The program sees only its own handlers. Where it has one, the record is saved and then that handler runs.
Where it has none, the run is ended and then the process dies of the signal. `signal.signal` is followed,
because servers set a handler late, and at the end put the default back and raise the signal again.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
import time
from contextlib import suppress
from signal import SIGTERM
from types import FrameType
from typing import Any, NoReturn, Protocol

from otel_ml._faults import contain
from otel_ml._threads import Background
from otel_ml.recording import signals
from otel_ml.recording.signals import DEFAULT

SAVE_SECONDS = 1.0  # That the program's own handler is kept waiting, at most.
_MAIN_THREAD_SECONDS = 0.25  # If it has not answered by then, it is in C.
_LAST_RESORT_SECONDS = 1.25  # Enough to note the signal without it.
_HIGH_DESCRIPTOR = 240
_STOP, _HANDLED = b"\0", b"\1"  # On the pipe. Anything else is a signal that ends the process.


class Listener(Protocol):
    patience: int  # Seconds after which the process dies, whatever `end` is doing.

    def save(self) -> None:
        """The program goes on, or ends in its own way."""

    def end(self) -> None: ...


class _Uncompiled:
    """Does what `_sigterm.c` does, except for the timer: `faulthandler` can write to the pipe too."""

    def __init__(self) -> None:
        self._armed = False

    def arm(self, descriptor: int, seconds: int, pass_on: int, /) -> None:
        if seconds:
            signals.set_in_system(SIGTERM, pass_on)
            faulthandler.register(SIGTERM, descriptor, False, chain=bool(pass_on))
            self._armed = True

    def disarm(self) -> None:
        if self._armed:
            self._armed = False
            faulthandler.unregister(SIGTERM)
            signals.set_in_system(SIGTERM, DEFAULT)


_trap: Any
try:
    from otel_ml.recording import _sigterm as _trap
except ImportError:
    _trap = _Uncompiled()


class _Termination:
    def __init__(self) -> None:
        self._pythons: int | None = None  # The system's handler that calls those in Python's table.
        self._theirs: Any = DEFAULT
        self._ours = self._handle  # One object, so that it can be recognised.
        self._replacements = {"signal": self._signal, "getsignal": self._getsignal}
        self._following = False
        self._reset()

    def _reset(self) -> None:
        self._listener: Listener | None = None
        self._thread: threading.Thread | None = None
        self._pipe: tuple[int, int] | None = None
        self._ending = threading.Lock()
        self._ended_by: int | None = None
        self._saved_at = 0.0

    def follow(self) -> None:
        """Starts no thread, and until `listen` changes nothing of what a signal does."""
        if signals.SUPPORTED and not self._following:
            self._following = True
            if (signals.core.signal, signals.core.getsignal) == (signals.set_both, signals.in_table):
                vars(signals.core).update(self._replacements)
            self._adopt()

    def listen(self, listener: Listener) -> None:
        """From any thread."""
        if self._following and self._listener is None:
            self._pipe = reading, writing = _pipe()
            os.set_blocking(writing, False)
            thread = Background("otel-ml sigterm", self._wait, reading, listener)
            with suppress(RuntimeError):  # No thread can start while the interpreter exits.
                thread.start()
                self._thread, self._listener = thread, listener
                self._arm()

    def stop(self, *, forked: bool = False) -> None:
        if not self._following or (self._ending.locked() and not forked):
            return
        self._following, self._listener = False, None
        _trap.disarm()
        for name, original in (("signal", signals.set_both), ("getsignal", signals.in_table)):
            if getattr(signals.core, name) is self._replacements[name]:
                setattr(signals.core, name, original)
        if signals.in_table(SIGTERM) is self._ours and signals.on_main_thread():
            signals.set_in_table(SIGTERM, self._theirs)
        if self._thread is not None and not forked:
            self._tell(_STOP)
            self._thread.join(SAVE_SECONDS)
        if forked or not (self._thread and self._thread.is_alive()):
            for end in self._pipe or ():
                with suppress(OSError):
                    os.close(end)
        self._reset()

    # What the program sees

    def _signal(self, number: int, handler: object, /) -> Any:
        if number != SIGTERM or not self._following or self._ending.locked():
            return self._unless_ours(signals.set_both(number, handler))
        _trap.disarm()
        try:
            return self._unless_ours(signals.set_both(number, handler))
        finally:
            self._adopt()
            self._arm()

    def _getsignal(self, number: int, /) -> Any:
        return self._unless_ours(signals.in_table(number))

    def _unless_ours(self, handler: object) -> Any:
        return self._theirs if handler is self._ours else handler

    def _adopt(self) -> None:
        handler = signals.in_table(SIGTERM)
        if handler is not self._ours:
            self._theirs = handler
            if (callable(handler) or handler == DEFAULT) and signals.on_main_thread():
                self._pythons = signals.set_in_table(SIGTERM, self._ours)

    def _arm(self) -> None:
        """A signal that is ignored is left alone, and so is one that a C library has taken."""
        expected = DEFAULT if self._theirs == DEFAULT else self._pythons
        if self._listener is not None and self._pipe is not None and signals.in_system(SIGTERM) == expected:
            pass_on = 0 if signals.in_table(SIGTERM) == DEFAULT else self._pythons or 0
            _trap.arm(self._pipe[1], self._listener.patience if self._is_fatal() else 0, pass_on)

    def _is_fatal(self) -> bool:
        return self._theirs == DEFAULT and os.getpid() != 1  # A container's first process ignores it.

    # When it comes

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_fatal() or self._ending.locked():
            self._end(self._listener)
            return
        if self._listener is not None:
            # On the other thread, which unlike this one is not in the middle of something.
            asked = time.monotonic()
            self._tell(_HANDLED)
            with suppress(Exception):  # gevent lets no handler sleep.
                while self._saved_at < asked and time.monotonic() < asked + SAVE_SECONDS:
                    time.sleep(0.002)
        if callable(self._theirs):
            self._theirs(number, frame)

    def _tell(self, message: bytes) -> None:
        if self._pipe is not None:
            with suppress(OSError):
                os.write(self._pipe[1], message)

    def _wait(self, pipe: int, listener: Listener) -> None:
        import selectors

        # Not a plain read: under gevent this is no thread, and would block the whole program.
        with suppress(OSError), selectors.DefaultSelector() as selector:  # The program may close every file.
            selector.register(pipe, selectors.EVENT_READ)
            while selector.select() and (messages := os.read(pipe, 4096)):
                if messages.strip(_STOP + _HANDLED):
                    self._end_in_time(listener)
                if _STOP in messages:
                    return
                began = time.monotonic()
                try:
                    listener.save()
                except Exception as error:
                    contain(error, "saving the record for SIGTERM")
                self._saved_at = began

    def _end_in_time(self, listener: Listener) -> NoReturn:
        deadline = time.monotonic() + listener.patience
        try:
            # Amid a batch of ours, the main thread holds locks that the end needs, and will answer after it.
            while signals.is_postponed(SIGTERM) and time.monotonic() < deadline - _LAST_RESORT_SECONDS:
                time.sleep(0.02)
            time.sleep(_MAIN_THREAD_SECONDS)
            Background("otel-ml end", self._end, listener).start()
        finally:
            time.sleep(max(deadline - time.monotonic(), 0))
            _die()

    def _end(self, listener: Listener | None) -> None:
        """Whichever thread comes first does it. The program does not go on meanwhile."""
        if self._ending.acquire(blocking=False):
            self._ended_by = threading.get_ident()
            try:
                if listener is not None:
                    listener.end()
            finally:
                _die()
        while self._ended_by not in (None, threading.get_ident()):
            time.sleep(1)


def _pipe() -> tuple[int, int]:
    """With high numbers. A program that closes every file gets the low ones again, for files of its own."""
    import fcntl

    ends = list(os.pipe())
    for index, low in enumerate(ends):
        with suppress(OSError):  # The limit on open files is lower.
            ends[index] = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
            os.close(low)
    return ends[0], ends[1]


def _die() -> NoReturn:
    signals.set_in_system(SIGTERM, DEFAULT)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
    os.kill(os.getpid(), SIGTERM)
    time.sleep(1)
    os._exit(128 + SIGTERM)  # Another handler was set meanwhile.


sigterm = _Termination()
