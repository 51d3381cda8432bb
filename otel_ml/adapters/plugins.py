"""Adapters that other packages register, in the entry point group `otel_ml.adapters`.

`importlib.metadata` takes longer to import than all our start-up, so the packages' files are read here.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple

from otel_ml._faults import contain
from otel_ml.adapters.imports import ImportWatcher

_SECTION = "[otel_ml.adapters]"
_METADATA = (".dist-info", ".egg-info")
_NO_FRAMEWORKS = frozenset({*sys.stdlib_module_names, "otel_ml", "sitecustomize", "usercustomize"})


class Plugin(NamedTuple):
    name: str  # Of the module whose import brings it in.
    target: str  # As `module:Class`.
    distribution: str

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def names_a_module(self) -> bool:
        return all(map(str.isidentifier, self.name.split(".")))


def installed() -> list[Plugin]:
    """In the order of `sys.path`. It imports none of them."""
    found: dict[tuple[str, str], Plugin] = {}
    for entry in sys.path:
        try:
            folder = os.path.abspath(entry)
            plugins = _in_folder(folder, os.stat(folder).st_mtime_ns)
        except (OSError, TypeError, ValueError):  # A program can put anything on its path.
            continue
        for plugin in plugins:
            found.setdefault((plugin.name, plugin.distribution), plugin)
    return list(found.values())


@lru_cache(maxsize=256)
def _in_folder(folder: str, modified: int) -> tuple[Plugin, ...]:
    """`modified` is only a key: it changes when a package is installed or removed."""
    names = sorted(name for name in os.listdir(folder) if name.endswith(_METADATA))
    return tuple(plugin for name in names for plugin in _declared(folder, name))


def _declared(folder: str, metadata: str) -> Iterator[Plugin]:
    try:
        with open(f"{folder}/{metadata}/entry_points.txt", "rb", buffering=0) as file:
            text = file.read().decode(errors="replace")
    except OSError:
        return
    if _SECTION not in text:
        return
    distribution, section = metadata.rpartition(".")[0].partition("-")[0].replace("_", "-"), ""
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            section = line
        elif section == _SECTION and "=" in line and not line.startswith(("#", ";")):
            name, _, target = line.partition("=")
            yield Plugin(name.strip(), "".join(target.partition("[")[0].split()), distribution)


class PluginWatcher(ImportWatcher):
    """Calls `ready` for each plugin whose framework the program has imported.

    Nothing is searched until the program imports a package that could be a framework. By then `sys.path`
    is whole, which it is not while Python starts.
    """

    def __init__(self, ready: Callable[[Plugin], None]) -> None:
        super().__init__()
        self._ready = ready
        self._searched: list[str] | None = None  # The path.
        self._known: set[Plugin] = set()
        self._waiting: dict[Plugin, bool] = {}

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        if any(map(_may_be_a_framework, sys.modules.copy())):
            self._search()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is None and sys.path != self._searched and _may_be_a_framework(name):
            try:
                self._search()
            except Exception as error:
                contain(error, "looking for other packages' adapters")
        return super().find_spec(name, path, target)

    def _search(self) -> None:
        self._searched = list(sys.path)
        news = [plugin for plugin in installed() if plugin not in self._known]
        self._known.update(news)
        for module in {
            each for plugin in news for each in (plugin.name, plugin.module)
        } - self._callbacks.keys():
            self.when_imported(module, self._release)
        self._waiting.update(dict.fromkeys(news, True))
        self._release()

    def _release(self) -> None:
        while plugin := next(filter(self._can_load, list(self._waiting)), None):
            if self._waiting.pop(plugin, False):  # Unless another thread's import has just taken it.
                self._ready(plugin)

    def _can_load(self, plugin: Plugin) -> bool:
        """The program may be importing the framework by way of the plugin, whose class is not there yet."""
        if not plugin.names_a_module:
            return True  # So that it is refused aloud, and does not wait for ever.
        return self._has_run(plugin.name) and (
            plugin.module not in sys.modules or self._has_run(plugin.module)
        )

    def _has_run(self, module: str) -> bool:
        return sys.modules.get(module) is not None and module not in self._callbacks


def _may_be_a_framework(module: str) -> bool:
    return module.partition(".")[0] not in _NO_FRAMEWORKS and not module.startswith("_")
