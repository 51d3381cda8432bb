"""What a built-in adapter is, and how it changes a framework so that it can be changed back."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from otel_ml._faults import warn_once
from otel_ml.recording.run import Run


class Patches:
    """Attributes that were replaced, and whatever else must be undone."""

    def __init__(self) -> None:
        self.active = True  # A wrapper that somebody holds on to must check this, and only pass calls on.
        self._undo: list[Callable[[], object]] = []

    def replace(self, owner: object, name: str, value: object) -> None:
        had_own, original = name in vars(owner), vars(owner).get(name)

        def restore() -> None:
            # If another library has patched over ours, taking ours out would take theirs out too.
            if vars(owner).get(name) is value:
                setattr(owner, name, original) if had_own else delattr(owner, name)

        setattr(owner, name, value)
        self._undo.append(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()


class BaseAdapter(ABC):
    """Tells a run's loops what a framework does. It is made once the program has imported the framework."""

    # It patches classes as it meets them, perhaps over another adapter's patches, so it is undone first.
    patches_late = False

    def __init__(self, run: Run, module: str) -> None:
        self.run, self.module = run, module
        self.patches = Patches()

    @abstractmethod
    def instrument(self) -> None:
        """Patch the framework, only through `self.patches`."""

    def watch(self, model: Any, name: str | None) -> bool:
        """Record this model's tensors under `name`. False if it is not of this framework."""
        return False

    def missing(self, what: str, effect: str) -> None:
        """A hook point has moved, or this version never had it."""
        framework = self.module.partition(".")[0]
        version = getattr(sys.modules.get(framework), "__version__", "(of unknown version)")
        warn_once((framework, what), f"{framework} {version} has no {what}, so {effect}")

    def uninstrument(self) -> None:
        self.patches.undo()


# By `BaseAdapter.module`. A callback that the user holds may outlive a run, so it looks its adapter up here.
at_work: dict[str, BaseAdapter] = {}
