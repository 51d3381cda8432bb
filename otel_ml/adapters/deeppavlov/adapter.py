"""Learns each model's config as it is built, and puts its calls and its trainer's under our timing."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from otel_ml._faults import contain
from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.deeppavlov import configs, models, private
from otel_ml.adapters.deeppavlov.calls import Calls, scope
from otel_ml.adapters.stages.guards import Guard, Guarded
from otel_ml.adapters.stages.hooks import Hooks
from otel_ml.recording.components import current
from otel_ml.recording.components.statistics import print_stats
from otel_ml.telemetry.step import EVAL


class DeepPavlovAdapter(BaseAdapter):
    """There are two: the trainers are imported only when a config names one."""

    def instrument(self) -> None:
        self._calls = Calls(self.patches)
        if self.module == private.TRAINER:
            self._instrument_trainer(sys.modules[private.TRAINER])
        else:
            self._instrument_chainer(sys.modules[private.CHAINER].Chainer)

    def watch(self, model: Any, name: str | None) -> bool:
        """Profile it, whatever its config says."""
        if found := models.is_chainer(model):
            models.watch(model, name)
        return found

    def _instrument_chainer(self, chainer: type) -> None:
        if not hasattr(chainer, private.COMPUTE):
            self.missing(f"Chainer.{private.COMPUTE}", "its components are not timed")
            return
        Hooks(self.patches, lambda _: True, self._calls.computes).add(chainer, (private.COMPUTE,))
        self.patches.replace(chainer, "train_on_batch", _TrainOnBatch(chainer, self._calls))
        self._after(chainer, "__init__", _made, "metadata.profiling is not read")
        for module in private.PARSERS:
            self._after(sys.modules.get(module), "parse_config", _parsed, "metadata.profiling is not read")

    def _instrument_trainer(self, module: Any) -> None:
        hooks = Hooks(self.patches, lambda _: True, self._choose_for_trainer)
        hooks.add(module.FitTrainer, ("fit_chainer", "test", "evaluate"))
        self._after(module, "from_params", self._built, "fitting is not timed for each component")

    def _after(self, owner: Any, name: str, action: Callable[[Any, Any, Any], None], effect: str) -> None:
        """`action` is given a call's first argument, its result and its caller's frame."""
        original, patches = getattr(owner, name, None), self.patches
        if original is None:
            self.missing(name, effect)
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if patches.active and args:
                try:
                    action(args[0], result, sys._getframe(1))
                except Exception as error:
                    contain(error, "following a DeepPavlov model being built")
            return result

        patches.replace(owner, name, wrapper)

    def _built(self, part: Any, component: Any, caller: Any) -> None:
        self._calls.will_be_fitted(component, part)

    def _choose_for_trainer(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> Guard | None:
        if (chainer := private.chainer_of(args[0])) is None:
            return None
        if method == "fit_chainer":
            return self._calls.trains(chainer, {})
        evaluating = scope.get()._replace(mode=EVAL)
        # A config that asks for profiling gets its table even from a quiet run.
        unasked = models.all_are_profiled() and not self.run.recorder.options.settings.quiet
        if method == "evaluate" and (models.config_of(chainer).profiling or unasked):
            return _Reporting(evaluating, models.name_of(chainer))
        return Guard(scope, evaluating)


def _made(chainer: Any, result: None, caller: Any) -> None:
    models.made(chainer, caller)


def _parsed(given: Any, parsed: Any, caller: Any) -> None:
    configs.mark(given, parsed)


class _Reporting(Guard):
    def __init__(self, evaluating: object, pipeline: str) -> None:
        super().__init__(scope, evaluating)
        self._pipeline = pipeline if (call := current()) is None else call.series.pipeline

    def returned(self, result: Any) -> Any:
        print_stats(self._pipeline, sys.stderr)  # Standard output holds DeepPavlov's reports, as JSON.
        return result


class _TrainOnBatch:
    """A chainer that can learn keeps this function as an attribute of its own, which stays as it is."""

    NAME = "train_on_batch"

    def __init__(self, owner: Any, calls: Calls) -> None:
        self._owner, self._calls = owner, calls

    def __get__(self, chainer: Any, kind: Any = None) -> Any:
        if chainer is None or self.NAME not in vars(chainer):
            return getattr(super(self._owner, kind if chainer is None else chainer), self.NAME)
        return Guarded(vars(chainer)[self.NAME], functools.partial(self._calls.trains_on_batch, chainer))

    def __set__(self, chainer: Any, function: Any) -> None:
        vars(chainer)[self.NAME] = function

    def __delete__(self, chainer: Any) -> None:
        if vars(chainer).pop(self.NAME, None) is None:
            raise AttributeError(self.NAME)
