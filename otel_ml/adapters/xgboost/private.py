"""What XGBoost does not promise to keep: the class that calls the callbacks, and its loops' variables."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import xgboost

CONTAINER_METHODS = ("before_training", "before_iteration", "after_iteration", "after_training")


class Call(NamedTuple):
    """What `train` or `cv` was given, of which a callback is told nothing."""

    data: Any = None
    evals: tuple[tuple[Any, str], ...] = ()
    parameters: Mapping[str, Any] = {}
    rounds: int | None = None
    continues: bool = True  # It may start from a model that has trees.


def container_class() -> type | None:
    kind = getattr(xgboost.callback, "CallbackContainer", None)
    return kind if all(hasattr(kind, name) for name in CONTAINER_METHODS) else None


def put_first(callback: Any, container: Any) -> bool:
    """The list is the container's own. Those after a callback that stops the training are not called."""
    if not isinstance(getattr(container, "callbacks", None), Iterable):
        return False
    container.callbacks = [callback, *(each for each in container.callbacks if each is not callback)]
    return True


def folds(model: Any) -> list[tuple[Any, Any]] | None:
    """Each fold's booster and held-out data, if it is what `cv` hands to callbacks."""
    packs = getattr(model, "cvfolds", ())
    return [(each.bst, each.dtest) for each in packs if {"bst", "dtest"} <= vars(each).keys()] or None


def loops() -> list[FrameType]:
    """This thread's calls of `train` and `cv` that are under way, the innermost first."""
    frame: FrameType | None = sys._getframe()
    found = []
    while frame is not None:
        if frame.f_code.co_name in ("train", "cv") and frame.f_globals.get("__name__") == "xgboost.training":
            found.append(frame)
        frame = frame.f_back
    return found


def call_of(loop: FrameType) -> Call | None:
    given = loop.f_locals
    if not {"params", "dtrain", "num_boost_round"} <= given.keys():
        return None
    parameters = _as_dict(given["params"] or {})
    if given.get("metrics"):  # Where `cv` has moved them.
        parameters["eval_metric"] = list(given["metrics"])
    evals = tuple(given.get("evals") or ())
    return Call(
        given["dtrain"], evals, parameters, given["num_boost_round"], given.get("xgb_model") is not None
    )


def _as_dict(parameters: Any) -> dict[str, Any]:
    """They may be pairs, which can name several metrics."""
    pairs = list(parameters.items() if isinstance(parameters, Mapping) else parameters)
    found = {str(key): value for key, value in pairs if value is not None}
    if len(metrics := [value for key, value in pairs if key == "eval_metric"]) > 1:
        found["eval_metric"] = metrics
    return found
