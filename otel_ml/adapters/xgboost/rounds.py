"""Which training a round belongs to. Each thread has one at a time."""

from __future__ import annotations

import math
import threading
from typing import Any

from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.wrapping import containing
from otel_ml.adapters.xgboost import private
from otel_ml.adapters.xgboost.capture import add_collections
from otel_ml.adapters.xgboost.metrics import History
from otel_ml.adapters.xgboost.training import Training

safely = containing("recording a boosting round")


class _Thread(threading.local):
    training: Training | None = None  # The latest, which may have closed.


class Rounds:
    """A training inside another, such as in its objective or a callback, is only part of the outer round."""

    def __init__(self, adapter: BaseAdapter) -> None:
        self._adapter, self._run = adapter, adapter.run
        self.thread = _Thread()
        self._described = False

    @property
    def training(self) -> Training | None:
        training = self.thread.training
        return None if training is None or training.closed else training

    def begins(self, model: Any, history: History) -> None:
        if (training := self.thread.training) is not None and training.goes_on(model):
            return
        training = self.training
        if training is None or not training.is_of(model):
            loops = private.loops()
            if training is not None:
                if len(loops) > 1:
                    return
                training.abandon()  # An exception ended it unseen.
            call = private.call_of(loops[0]) if loops else None
            if call is None or not (hasattr(model, "predict") or private.folds(model)):
                self._adapter.missing(
                    "`train` or `cv` of the form that we know", "only steps and metrics are recorded"
                )
            call = call or private.Call()
            training = self._start(model, call, model.num_boosted_rounds() if call.continues else 0)
        training.round_begins(history)

    def begins_by_hand(self, booster: Any, data: Any, number: int) -> Training:
        """The program calls `update` or `boost` in a loop of its own."""
        training = self._start(booster, private.Call(data), number)
        training.round_begins({})
        return training

    def is_evaluated(self, model: Any) -> None:
        if (training := self.thread.training) is not None and training.takes_scores(model):
            return
        if (training := self.training) is not None and training.is_of(model):
            training.round_is_evaluated()

    def are_over(self) -> None:
        # Not by the model, for which early stopping may have handed on a slice.
        if (training := self.training) is not None and len(private.loops()) <= 1:
            training.finish()

    def fail(self, model: Any, error: BaseException) -> None:
        if (training := self.training) is not None and training.is_of(model):
            training.close(error)

    def _start(self, model: Any, call: private.Call, first: int) -> Training:
        if not self._described:
            self._describe(call)
        training = self.thread.training = Training(self._run, model, call, first)
        return training

    def _describe(self, call: private.Call) -> None:
        """The first training's parameters become the run's."""
        recorder = self._run.recorder
        add_collections(recorder.catalog)
        given = {**call.parameters, "num_boost_round": call.rounds} if call.rounds is not None else {}
        recorder.hyperparameters = {
            key: _plain(each) for key, each in given.items()
        } | recorder.hyperparameters
        self._described = True


def _plain(value: Any) -> Any:
    """A copy that JSON can hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return getattr(value, "__name__", None) or str(value)
