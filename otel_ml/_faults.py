"""Keep our own errors away from the user's program, and say each thing once.

Warnings go through `logging`: `warnings.warn` would raise in a program run with `-W error`.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Hashable

logger = logging.getLogger("otel_ml")

# The tests set this, so that no error of ours hides behind a warning.
strict = os.environ.get("_OTEL_ML_STRICT") == "1"
raised: list[BaseException] = []

# Names built at run time could otherwise make warnings, and this set, grow without end.
_MAX_WARNINGS = 100
_said: set[Hashable] = set()


def printable(text: str) -> str:
    """Escape whatever a terminal would act on instead of showing."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn_once(key: Hashable, message: str) -> None:
    """Log `message`, unless something was already said under `key`."""
    if key in _said or len(_said) > _MAX_WARNINGS:
        return
    _said.add(key)
    if len(_said) > _MAX_WARNINGS:
        message = "further warnings are left out"
    logger.warning("otel-ml: %s", printable(message))


def forget_warnings() -> None:
    """Let a new run say its own warnings."""
    _said.clear()


def contain(error: Exception, doing: str) -> None:
    """Swallow an unexpected error of ours, met while `doing` something. Call it in an `except` block."""
    if strict:
        raised.append(error)  # A background thread's error reaches no caller, so the tests look here.
        raise error
    warn_once(doing, f"internal error while {doing}; your program goes on ({type(error).__name__}: {error})")
    logger.debug("otel-ml: the traceback follows", exc_info=error)
