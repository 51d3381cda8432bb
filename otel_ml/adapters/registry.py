"""The adapters, and which of them are at work."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

from otel_ml._faults import contain, warn_once
from otel_ml.adapters import base
from otel_ml.adapters.imports import ImportWatcher
from otel_ml.adapters.plugins import Plugin, PluginWatcher, installed
from otel_ml.recording.run import Run
from otel_ml.settings import Settings


class Entry(NamedTuple):
    package: str  # Under `otel_ml.adapters`. Its module `adapter` has the class, and any `make_callback`.
    class_name: str
    modules: tuple[str, ...]  # The import of each of these brings one in.
    has_callback: bool = True
    has_profiler: bool = False  # In its module `profiler`.
    part_of: str | None = None  # Disabling that one disables it too.


# By their names in OTEL_ML_DISABLED_ADAPTERS.
ADAPTERS = {
    "torch": Entry("pytorch", "PyTorchAdapter", ("torch",), has_callback=False, has_profiler=True),
    "tensorflow": Entry(
        "tensorflow", "TensorFlowAdapter", ("tensorflow",), has_callback=False, has_profiler=True
    ),
    "jax": Entry("jax", "JaxAdapter", ("jax",), has_callback=False, has_profiler=True),
    "keras": Entry("keras", "KerasAdapter", ("keras",)),
    "estimator": Entry("estimator", "EstimatorAdapter", ("tensorflow_estimator.python.estimator.estimator",)),
    "xgboost": Entry("xgboost", "XGBoostAdapter", ("xgboost",)),
    "mxnet": Entry("mxnet", "MXNetAdapter", ("mxnet",), has_callback=False),
    "lightning": Entry("lightning", "LightningAdapter", ("lightning.pytorch", "pytorch_lightning")),
    "transformers": Entry("transformers", "TransformersAdapter", ("transformers.trainer",)),
    "hf_pipeline": Entry(
        "hf_pipeline",
        "PipelineAdapter",
        ("transformers.pipelines.base",),
        has_callback=False,
        part_of="transformers",
    ),
    "sklearn": Entry("sklearn", "ScikitLearnAdapter", ("sklearn.pipeline",), has_callback=False),
    "deeppavlov": Entry(
        "deeppavlov",
        "DeepPavlovAdapter",
        ("deeppavlov", "deeppavlov.core.trainers.fit_trainer"),
        has_callback=False,
    ),
}
ALIASES = {
    "pytorch": "torch",
    "pytorch_lightning": "lightning",
    "huggingface": "transformers",
    "scikit-learn": "sklearn",
}


def is_disabled(name: str, settings: Settings) -> bool:
    disabled = {ALIASES.get(each, each) for each in settings.disabled_adapters}
    return name.lower() in disabled or (name in ADAPTERS and ADAPTERS[name].part_of in disabled)


def clash(plugin: Plugin) -> str | None:
    """Why it cannot have its name, if that is so."""
    name = plugin.name
    if not plugin.names_a_module:
        return "its name must be that of its framework's module"
    if name in ADAPTERS or name in ALIASES or any(name in entry.modules for entry in ADAPTERS.values()):
        return "otel-ml has an adapter of that name"
    first = next((each for each in installed() if each.name == name), plugin)
    return None if first == plugin else f"the package {first.distribution} has an adapter of that name"


class Adapters:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._adapters: list[base.BaseAdapter] = []
        self._watcher = ImportWatcher()
        self._plugins: PluginWatcher | None = None

    def start(self) -> None:
        options = self._run.recorder.options
        for name, entry in ADAPTERS.items():
            instrument = options.instrument and not is_disabled(name, options.settings)
            for module in entry.modules:
                self._watcher.when_imported(module, partial(self._add, entry, module, instrument))
        if options.instrument:
            self._plugins = PluginWatcher(self._add_plugin)
            self._plugins.start()

    def when_imported(self, module: str, callback: Callable[[], None]) -> None:
        """Now, or once the program imports it, unless `stop` comes first."""
        self._watcher.when_imported(module, callback)

    def watch(self, model: object, name: str | None) -> None:
        # PyTorch last: a Keras model may be a torch module too.
        order = sorted(self._adapters, key=lambda adapter: adapter.module == "torch")
        if not any(adapter.watch(model, name) for adapter in order):
            kind = type(model).__name__
            warn_once(
                ("watch", kind), f"a {kind} cannot be watched: it is no model of a framework that we know"
            )

    def stop(self) -> None:
        self._watcher.stop()
        if self._plugins is not None:
            self._plugins.stop()
        self._adapters.sort(key=lambda adapter: adapter.patches_late)
        while self._adapters:
            adapter = self._adapters.pop()
            base.at_work.pop(adapter.module, None)
            adapter.uninstrument()

    def _add(self, entry: Entry, module: str, instrument: bool) -> None:
        """An adapter that does not instrument still serves `watch`, `save_scalar` and its callback."""
        adapter = None
        try:
            kind = getattr(import_module(f"otel_ml.adapters.{entry.package}.adapter"), entry.class_name)
            adapter = base.at_work[module] = kind(self._run, module)
            self._adapters.append(adapter)
            if entry.has_profiler:
                self._add_profiler(entry, adapter)
            if instrument:
                adapter.instrument()
        except Exception as error:
            if adapter is not None:
                adapter.uninstrument()
            contain(error, f"instrumenting {module}")

    def _add_plugin(self, plugin: Plugin) -> None:
        if is_disabled(plugin.name, self._run.recorder.options.settings):
            return
        if (reason := clash(plugin)) is not None:
            whose = f"the adapter {plugin.name} of the package {plugin.distribution}"
            warn_once(plugin, f"{whose} is not used: {reason}")
            return
        from otel_ml.adapters.public import Host

        self._adapters.append(host := Host(self._run, plugin))
        host.instrument()

    def _add_profiler(self, entry: Entry, adapter: base.BaseAdapter) -> None:
        profiler = import_module(f"otel_ml.adapters.{entry.package}.profiler").Profiler(adapter)
        profiling = self._run.profiling
        profiling.add(adapter.module, profiler)
        for owner, name in profiler.starters() if profiling.asked_for else ():
            if (starter := getattr(owner, name, None)) is not None:
                adapter.patches.replace(owner, name, profiling.giving_way(profiler, starter))
