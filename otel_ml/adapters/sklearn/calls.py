"""Which calls of an estimator are a pipeline's or a stage's, and under which name and mode."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from otel_ml.adapters.base import Patches
from otel_ml.adapters.sklearn import composites, private
from otel_ml.adapters.sklearn.composites import Stages
from otel_ml.adapters.sklearn.entries import Entry
from otel_ml.adapters.sklearn.scopes import NO_STAGES, Roster, Scope, scope
from otel_ml.adapters.stages.guards import Guard, Guarded, Timing, first_of, size_of
from otel_ml.adapters.stages.hooks import Hooks
from otel_ml.adapters.stages.naming import Path, names_of
from otel_ml.recording.components import DURATION, Component
from otel_ml.telemetry.step import EVAL, TRAIN

# With None, a method has the mode of what it is called from: fitting transforms too.
_MODES: dict[str, str | None] = {
    **dict.fromkeys(("fit", "fit_transform", "fit_predict", "fit_resample", "partial_fit"), TRAIN),
    **dict.fromkeys(("predict", "predict_proba", "predict_log_proba", "decision_function", "score_samples")),
    **dict.fromkeys(("transform", "inverse_transform")),
    "score": EVAL,
}
_METHODS = tuple(_MODES)
_CLONE = "__sklearn_clone__"
_STAGE_METHODS = (*_METHODS, _CLONE)
_DELEGATE = "__getattr__"  # By which a wrapper, such as `FrozenEstimator`, has methods that its class lacks.

_component = lru_cache(maxsize=1024)(Component)
_hooks: Hooks | None = None  # The latest. A method that the program holds may outlive a run, as at a fork.


def instrument(patches: Patches) -> bool:
    """False if the composites' base class is missing."""
    global _hooks
    _hooks = Hooks(patches, _is_wanted, _choose)
    if (base := private.base_of_composites()) is not None:
        _hooks.add_family(base, _METHODS, only=composites.list_name)
    return base is not None


def is_instrumented() -> bool:
    return _hooks is not None and _hooks.patches.active


def hook_stages(stages: Stages) -> None:
    if (hooks := _hooks) is not None:
        for _, stage in stages:
            hooks.add(type(stage), _STAGE_METHODS)
            if _DELEGATE in vars(type(stage)):
                hooks.add(type(stage), (_DELEGATE,))


def _is_wanted(estimator: Any) -> bool:
    return estimator in scope.get().roster or composites.list_name(type(estimator)) is not None


def _choose(method: str, args: list[Any], kwargs: dict[str, Any]) -> Guard | None:
    estimator, outer, hooks = args[0], scope.get(), _hooks
    if hooks is None or not hooks.patches.active or outer.estimator is estimator:
        return None
    if method == _DELEGATE:
        return _Delegating(estimator, args[1]) if args[1] in _MODES else None
    step = outer.roster.step_of(estimator)
    if method == _CLONE:
        return None if step is None else _Cloning(outer, step)
    stages = composites.declared(estimator) if composites.list_name(type(estimator)) else None
    if step is not None:
        path, names = (*outer.path, step), outer.names
    elif stages is not None:
        path, names = _as_outermost(estimator, stages, outer)
    else:
        return None

    mode, roster = _MODES[method] or outer.mode, NO_STAGES
    if mode is None and outer.estimator is None and private.asks_to_evaluate(sys._getframe(1)):
        mode = EVAL
    if stages:
        called = stages if _MODES[method] == TRAIN else composites.fitted(estimator, stages)
        roster = Roster(called)
        hook_stages(called)
    name, batch = names.get(path) or type(estimator).__name__, first_of(args, kwargs, 1)
    inner = Scope(estimator, path, names, roster, mode)
    if outer.log is None:
        return Timing(scope, inner, _component(name, None, DURATION, mode), estimator, batch)
    entry = Entry(name, mode, size_of(batch), estimator if outer.has_marks else None)
    outer.log.append(entry)
    return Guard(scope, inner._replace(log=entry.inside, has_marks=outer.has_marks), entry)


def _as_outermost(composite: Any, stages: Stages, outer: Scope) -> tuple[Path, Mapping[Path, str]]:
    """One that a stage hides, as a search does, has that stage's step in all its names."""
    names = names_of(tuple(composites.tree(composite, stages)))
    if outer.estimator is None:
        return (), names
    holder = outer.path[-1] if outer.path else "inner"
    return (holder,), {(holder, *path): _inside(holder, name) for path, name in names.items()}


def _inside(holder: str, name: str) -> str:
    return name.replace("[", f"[{holder}.", 1) if "[" in name else f"{name}[{holder}]"


class _Delegating(Guard):
    def __init__(self, stage: Any, method: str) -> None:
        super().__init__(scope, scope.get())
        self._stage, self._method = stage, method

    def returned(self, result: Any) -> Any:
        if not callable(result):
            return result
        return Guarded(result, lambda args, kwargs: _choose(self._method, [self._stage, *args], kwargs))


class _Cloning(Guard):
    """A `ColumnTransformer` fits clones of its stages, and so does a pipeline with `memory`."""

    def __init__(self, outer: Scope, step: str) -> None:
        super().__init__(scope, outer._replace(roster=NO_STAGES))
        self._roster, self._step = outer.roster, step

    def returned(self, result: Any) -> Any:
        self._roster.add_clone(self._step, result)
        return result
