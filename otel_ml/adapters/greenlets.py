"""Hear that gevent has patched the standard library.

A lock that was made before then keeps threads apart but not greenlets, so a run that began as Python
started must be made anew.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from otel_ml._faults import contain

EVENTS = "gevent.events"

_patched: Callable[[], None] | None = None


def listen(patched: Callable[[], None]) -> None:
    """Once `EVENTS` has been imported, which gevent does as it begins to patch."""
    global _patched
    _patched, subscribers = patched, sys.modules[EVENTS].subscribers
    if _on_event not in subscribers:
        subscribers.append(_on_event)


def _on_event(event: Any) -> None:
    if _patched is not None and type(event).__name__ == "GeventDidPatchAllEvent":
        try:
            _patched()
        except Exception as error:
            contain(error, "following gevent's patches")
