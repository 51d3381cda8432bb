"""The one callback, whether the user hands it to XGBoost or the adapter does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xgboost.callback import TrainingCallback

from otel_ml._cost import Stopwatch, is_sampled
from otel_ml._faults import contain
from otel_ml.adapters import base
from otel_ml.adapters.xgboost.metrics import History
from otel_ml.adapters.xgboost.rounds import Rounds


class Callback(TrainingCallback):
    """It holds nothing, so it serves any number of trainings, threads and runs."""

    def before_iteration(self, model: Any, epoch: int, evals_log: History) -> bool:
        _tell(Rounds.begins, model, evals_log)
        return False

    def after_iteration(self, model: Any, epoch: int, evals_log: History) -> bool:
        _tell(Rounds.is_evaluated, model)
        return False

    def after_training(self, model: Any) -> Any:
        _tell(Rounds.are_over)
        return model

    def __deepcopy__(self, memo: object) -> Callback:
        return self

    def __copy__(self) -> Callback:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """An estimator is pickled with its callbacks, and must load where we are not installed."""
        return TrainingCallback, ()


def _tell(event: Callable[..., None], *arguments: Any) -> None:
    adapter: Any = base.at_work.get("xgboost")
    if adapter is not None:
        stopwatch = is_sampled() and Stopwatch()
        try:
            event(adapter.rounds, *arguments)
        except Exception as error:
            contain(error, "recording a boosting round")
        if stopwatch:
            stopwatch.stop()


CALLBACK = Callback()
