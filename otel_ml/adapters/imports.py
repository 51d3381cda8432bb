"""Call a function once the program has imported a module, without importing it ourselves."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder on `sys.meta_path` that finds nothing itself."""

    def __init__(self) -> None:
        self._callbacks: dict[str, Callable[[], None]] = {}
        self._searching = threading.local()

    def when_imported(self, name: str, callback: Callable[[], None]) -> None:
        module = sys.modules.get(name)
        self._callbacks[name] = callback
        if module is not None:
            _when_finished(getattr(module, "__spec__", None), lambda: self._imported(name))
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        self._callbacks.clear()
        if self in sys.meta_path:
            # A new list, because an import under way may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._callbacks or getattr(self._searching, "now", False):
            return None
        self._searching.now = True  # Another tool's finder may ask all the others too.
        try:
            specs = (
                finder.find_spec(name, path, target)
                for finder in sys.meta_path
                if hasattr(finder, "find_spec")
            )
            spec = next(filter(None, specs), None)
        finally:
            self._searching.now = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, lambda: self._imported(name))  # type: ignore[assignment]
        return spec

    def _imported(self, name: str) -> None:
        if (callback := self._callbacks.pop(name, None)) is not None:
            callback()


class _Loader:
    def __init__(self, spec: ModuleSpec, imported: Callable[[], None]) -> None:
        self._spec, self._imported = spec, imported
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)  # A copy has none while it is being made.

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader  # The module never sees us.
        self._loader.exec_module(module)
        self._imported()


def _when_finished(spec: Any, finished: Callable[[], None]) -> None:
    """A module is in `sys.modules` from the start of its import, which another thread may be amid.

    So may a fork. All that marks the end is that `importlib` clears the private `_initializing` of its spec.
    `finished` may be called twice.
    """
    if not getattr(spec, "_initializing", False):
        finished()
        return
    kind: Any = type(spec)

    def set_attribute(self: Any, name: str, value: object) -> None:
        ends = name == "_initializing" and not value
        if ends:
            self.__class__ = kind
        kind.__setattr__(self, name, value)
        if ends:
            finished()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})
    if not spec._initializing:  # It ended meanwhile.
        finished()
