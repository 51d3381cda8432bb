"""The callback that a user can hand to a trainer. It has no state, so checkpoints get nothing of it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from otel_ml.adapters.base import at_work
from otel_ml.adapters.lightning.stage import EVENTS
from otel_ml.adapters.pytorch.private import tracing
from otel_ml.adapters.pytorch.wrapping import unseen

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def make_callback(name: str) -> Any:
    """One that suits the trainers of both packages, if the program has imported both."""
    named = "pytorch_lightning" if name == "pytorch_lightning" else "lightning.pytorch"
    packages = tuple(each for each in _PACKAGES if each in sys.modules) or (named,)
    return _callback_class(packages)()


def _remake(packages: tuple[str, ...]) -> Any:
    return _callback_class(packages)()


@cache
def _callback_class(packages: tuple[str, ...]) -> type:
    members: dict[str, Any] = {hook: _forwarding(hook) for hook in EVENTS}
    members["__reduce__"] = lambda self: (_remake, (packages,))  # A trainer is pickled to spawn its ranks.
    return type("OtelMlCallback", tuple(import_module(each).Callback for each in packages), members)


def _forwarding(hook: str) -> Callable[..., None]:
    def tell(callback: object, call: tuple[Any, tuple[Any, ...]]) -> None:
        trainer, args = call
        for package in _PACKAGES:
            adapter: Any = at_work.get(package)
            if adapter is not None and isinstance(trainer, sys.modules[package].Trainer):
                if adapter.listens_to(callback, hook):
                    adapter.hear(trainer, hook, args)
                return

    def method(self: object, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if not tracing():
            unseen(tell, self, (trainer, args))

    return method
