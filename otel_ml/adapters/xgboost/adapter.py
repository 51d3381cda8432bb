"""Puts our callback into every training, and times what the booster does in a round."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import xgboost

from otel_ml._cost import Stopwatch, is_sampled
from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.wrapping import argument
from otel_ml.adapters.xgboost import private
from otel_ml.adapters.xgboost.callback import CALLBACK, Callback
from otel_ml.adapters.xgboost.rounds import Rounds, safely
from otel_ml.adapters.xgboost.training import Training
from otel_ml.recording.api import phase
from otel_ml.recording.run import Run

Method = Callable[..., Any]


class XGBoostAdapter(BaseAdapter):
    """Only methods are patched: a program may have imported `train` by name before the run began."""

    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self.rounds = Rounds(self)
        self._inserts = False  # Our callback, into the latest training.

    def instrument(self) -> None:
        if (container := private.container_class()) is not None:
            self._wrap(container, "before_training", self._inserting)
            for name in ("before_iteration", "after_iteration"):
                self._wrap(container, name, self._hearing_errors)
        self._wrap(xgboost.Booster, "update", self._boosting)
        self._wrap(xgboost.Booster, "boost", self._boosting)
        self._wrap(xgboost.Booster, "eval_set", functools.partial(self._timing, "evaluate"))
        self._wrap(xgboost.Booster, "save_model", functools.partial(self._timing, "checkpoint"))

    def watch(self, model: Any, name: str | None) -> bool:
        """There is nothing to find: every training is recorded, and no tensor's name has the model's."""
        return isinstance(model, (xgboost.Booster, getattr(xgboost, "XGBModel", ())))

    def _wrap(self, owner: type, name: str, make: Callable[[Method], Method]) -> None:
        """Each wrapper is one frame: it runs just after XGBoost has emptied the caches."""
        if (original := getattr(owner, name, None)) is None:
            self.missing(f"{owner.__name__}.{name}", "its time is counted as other")
        else:
            self.patches.replace(owner, name, functools.wraps(original)(make(original)))

    def _inserting(self, original: Method) -> Method:
        def before_training(container: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.patches.active:
                self._inserts = safely(private.put_first, CALLBACK, container)
            return original(container, *args, **kwargs)

        return before_training

    def _hearing_errors(self, original: Method) -> Method:
        def run_callbacks(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                if self.patches.active:
                    safely(self.rounds.fail, argument(args, kwargs, 1, "model"), error)
                raise

        return run_callbacks

    def _boosting(self, original: Method) -> Method:
        patches, thread, boosting = self.patches, self.rounds.thread, phase("boost")

        def boost(booster: Any, /, *args: Any, **kwargs: Any) -> Any:
            training, alone = thread.training, None
            if patches.active and (training is None or training.closed):
                training = alone = safely(self._begin_alone, booster, args, kwargs)
            if training is None or not patches.active:
                return original(booster, *args, **kwargs)
            stopwatch = is_sampled() and Stopwatch(original)
            try:
                with boosting:
                    result = (stopwatch or original)(booster, *args, **kwargs)
            except BaseException as error:
                safely(self.rounds.fail, booster, error)
                raise
            if stopwatch:
                stopwatch.stop()
            if alone is not None:
                safely(alone.round_is_evaluated)
                safely(alone.finish)
            return result

        return boost

    def _begin_alone(self, booster: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Training | None:
        given = dict(zip(("dtrain", "iteration"), args, strict=False)) | kwargs
        data, number = given.get("dtrain"), given.get("iteration")
        if not isinstance(data, xgboost.DMatrix):
            return None  # XGBoost is about to say so.
        if private.loops() and not self._inserts:
            self.missing(
                "CallbackContainer of the form that we know",
                "metrics are recorded only with otel_ml.callback('xgboost')",
            )
        return self.rounds.begins_by_hand(booster, data, number if isinstance(number, int) else 0)

    def _timing(self, name: str, original: Method) -> Method:
        patches, thread, marker = self.patches, self.rounds.thread, phase(name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if (training := thread.training) is None or training.closed or not patches.active:
                return original(*args, **kwargs)
            stopwatch = is_sampled() and Stopwatch(original)
            with marker:
                result = (stopwatch or original)(*args, **kwargs)
            if stopwatch:
                stopwatch.stop()
            return result

        return timed


def make_callback(name: str) -> Callback:
    return CALLBACK
