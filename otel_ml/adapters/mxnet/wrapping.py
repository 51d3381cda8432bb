"""Wrappers that report a call's start and end."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from otel_ml.adapters.base import Patches
from otel_ml.adapters.wrapping import containing

if TYPE_CHECKING:
    from otel_ml.adapters.mxnet.engine import Engine
    from otel_ml.adapters.mxnet.forward import Inside

# Called with a call's result, or None, and with its error, or None.
End = Callable[[Any, BaseException | None], None]
# Called with a call's arguments and keywords. None leaves the call alone.
Begin = Callable[[tuple[Any, ...], dict[str, Any]], End | None]


class Nesting(threading.local):
    """What this thread is in the middle of. A wrapper restores it, however its call ends."""

    mute = False  # Nothing that it calls is of interest.
    inside: Inside | None = None  # The model that is running, if the blocks within it are looked at.


safely = containing("watching MXNet")


def wrap(
    original: Callable[..., Any], begin: Begin, nesting: Nesting, engine: Engine, patches: Patches
) -> Callable[..., Any]:
    """Calls within the call are muted, unless `begin` says otherwise."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if nesting.mute or not patches.active:
            return original(*args, **kwargs)
        inside, nesting.mute = nesting.inside, True
        end = None
        try:
            end = safely(begin, args, kwargs)
            result = original(*args, **kwargs)
            if engine.failure is not None:
                engine.raise_failure()
        except BaseException as error:
            if end is not None:
                safely(end, None, error)
            raise
        else:
            if end is not None:
                safely(end, result, None)
            if engine.failure is not None:
                engine.raise_failure()
            return result
        finally:
            nesting.mute, nesting.inside = False, inside

    return wrapper
