"""The adapters, and which of them are at work."""

from __future__ import annotations

from functools import partial
from importlib import import_module

from otel_ml._faults import contain, warn_once
from otel_ml.adapters.base import Adapter
from otel_ml.adapters.imports import ImportWatcher
from otel_ml.recording.run import Run
from otel_ml.settings import Settings

# By the module whose import brings each one in, which is also its name in OTEL_ML_DISABLED_ADAPTERS.
ADAPTERS = {"torch": ("otel_ml.adapters.pytorch.adapter", "PyTorchAdapter")}
_ALIASES = {"pytorch": "torch"}


def is_disabled(module: str, settings: Settings) -> bool:
    return module in {_ALIASES.get(name, name) for name in settings.disabled_adapters}


class Adapters:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._adapters: list[Adapter] = []
        self._watcher = ImportWatcher()

    def start(self) -> None:
        options = self._run.recorder.options
        for module in ADAPTERS:
            instrument = options.instrument and not is_disabled(module, options.settings)
            self._watcher.when_imported(module, partial(self._add, module, instrument))

    def watch(self, model: object, name: str | None) -> None:
        if not any(adapter.watch(model, name) for adapter in self._adapters):
            kind = type(model).__name__
            warn_once(("watch", kind), f"a {kind} cannot be watched: it is no model of {', '.join(ADAPTERS)}")

    def stop(self) -> None:
        self._watcher.stop()
        while self._adapters:
            self._adapters.pop().uninstrument()

    def _add(self, module: str, instrument: bool) -> None:
        """An adapter that does not instrument still serves `watch` and `save_scalar`."""
        adapter = None
        try:
            path, name = ADAPTERS[module]
            adapter = getattr(import_module(path), name)(self._run)
            self._adapters.append(adapter)
            if instrument:
                adapter.instrument()
        except Exception as error:
            if adapter is not None:
                adapter.uninstrument()
            contain(error, f"instrumenting {module}")
