"""The current step is a context variable, and TensorFlow and JAX call us back from threads of their own."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

Runner = Callable[..., Any]


def in_own_context(action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return action(*args, **kwargs)


class SharedContext:
    """A copy of this thread's, for threads that take turns."""

    def __init__(self) -> None:
        self._context, self._entered = contextvars.copy_context(), False

    def __call__(self, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._entered:
            return action(*args, **kwargs)
        self._entered = True
        try:
            return self._context.run(action, *args, **kwargs)
        finally:
            self._entered = False
