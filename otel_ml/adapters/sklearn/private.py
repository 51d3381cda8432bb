"""What scikit-learn and joblib do not promise to keep: a base class, callers' names, and parallel tasks."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

_LOCAL_PROCESSES = ("LokyBackend", "MultiprocessingBackend")
_FITTING = ("fit", "fit_transform", "fit_predict", "partial_fit")
_JUDGING = ("sklearn.metrics", "sklearn.inspection")


def base_of_composites() -> type | None:
    """With it, we learn of `ColumnTransformer` whenever the program imports that."""
    return getattr(sys.modules.get("sklearn.utils.metaestimators"), "_BaseComposition", None)


def parallel_class() -> type | None:
    return getattr(sys.modules.get("sklearn.utils.parallel"), "Parallel", None)


def joblibs_parallel_class() -> type | None:
    return getattr(sys.modules.get("joblib"), "Parallel", None)


def asks_to_evaluate(frame: FrameType | None) -> bool:
    """Whether scikit-learn itself is calling, to fit another estimator or to judge this one."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("sklearn."):
            if frame.f_code.co_name in _FITTING or module.startswith(_JUDGING):
                return True
        elif not module.startswith(("otel_ml.", "joblib.")):
            break
        frame = frame.f_back
    return False


def function_of(task: Any) -> Any:
    """None unless it has the form that `delayed` gives."""
    if not (isinstance(task, tuple) and len(task) == 3):
        return None
    return task[0].function if is_scikit_learns(task) else task[0]


def with_function(task: Any, function: Any) -> Any:
    if not is_scikit_learns(task):
        return function, *task[1:]
    task[0].function = function
    return task


def is_scikit_learns(task: Any) -> bool:
    """Whether its own `delayed` made the task, and not joblib's."""
    return type(task[0]).__name__ == "_FuncWrapper"


def uses_local_processes(parallel: Any) -> bool:
    """Those can import us, which a cluster's workers may not."""
    return _backend(parallel) in _LOCAL_PROCESSES


def is_sequential(parallel: Any) -> bool:
    return _backend(parallel) == "SequentialBackend"


def _backend(parallel: Any) -> str:
    """It is settled only once the call has begun."""
    return type(getattr(parallel, "_backend", None)).__name__
