"""Keep our own errors away from the user's program, and say each thing once.

Warnings go through `logging`: `warnings.warn` would raise in a program run with `-W error`.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Hashable, Iterator
from itertools import pairwise
from types import FrameType

from otel_ml._forks import SharedSet

logger = logging.getLogger("otel_ml")

# The tests set this, so that no error of ours hides behind a warning.
strict = os.environ.get("_OTEL_ML_STRICT") == "1"
raised: list[BaseException] = []

_TAKES_ANY_NUMBER = 0x04  # `inspect.CO_VARARGS`, without that slow import.

# Names built at run time could otherwise make warnings, and this set, grow without end.
_MAX_WARNINGS = 100
_said: set[Hashable] = set()
_said_by_any, _first_process = SharedSet(), os.getpid()


def printable(text: str) -> str:
    """Escape whatever a terminal would act on instead of showing."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn_once(key: Hashable, message: str) -> None:
    """Log `message`, unless something was already said under `key`, or in a fork, these very words."""
    if key in _said or len(_said) > _MAX_WARNINGS:
        return
    _said.add(key)
    if len(_said) > _MAX_WARNINGS:
        message = "further warnings are left out"
    if os.getpid() == _first_process or message not in _said_by_any:
        _said_by_any.add(message)
        logger.warning("otel-ml: %s", printable(message))


def forget_warnings() -> None:
    """Let a new run say its own warnings."""
    global _said_by_any, _first_process
    _said.clear()
    _said_by_any, _first_process = SharedSet(), os.getpid()


def let_through(error: Exception) -> None:
    """Raise it again if it is the program's: a handler of a signal runs amid any code, also ours."""
    traceback = error.__traceback__
    while traceback is not None and (traceback := traceback.tb_next) is not None:
        pairs = pairwise(_arguments(traceback.tb_frame))
        if any(isinstance(number, int) and isinstance(frame, FrameType) for number, frame in pairs):
            raise error


def _arguments(frame: FrameType) -> Iterator[object]:
    code, values = frame.f_code, frame.f_locals
    yield from map(values.get, code.co_varnames[: code.co_argcount])
    if code.co_flags & _TAKES_ANY_NUMBER:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        yield from rest if type(rest) is tuple else ()


def contain(error: Exception, doing: str) -> None:
    """Swallow an unexpected error of ours, met while `doing` something. Call it in an `except` block."""
    let_through(error)
    if strict:
        raised.append(error)  # A background thread's error reaches no caller, so the tests look here.
        raise error
    warn_once(doing, f"internal error while {doing}; your program goes on ({type(error).__name__}: {error})")
    logger.debug("otel-ml: the traceback follows", exc_info=error)
