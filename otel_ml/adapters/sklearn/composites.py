"""The three estimators that are made of stages, and which stages each has."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from otel_ml.adapters.stages.naming import Path

Stages = list[tuple[str, Any]]

# Where each lists its stages.
_LISTS = {"Pipeline": "steps", "FeatureUnion": "transformer_list", "ColumnTransformer": "transformers"}
# Where searches, ensembles and other wrappers keep what they wrap.
_WRAPPED = ("estimator", "estimators", "final_estimator", "regressor")
_SEQUENCE, _NO_STAGE = (list, tuple), (str, type, type(None))


def _list_name(kind: type) -> str | None:
    """None for a class that is no composite."""
    own = (each.__name__ for each in kind.__mro__ if str(each.__module__).startswith("sklearn."))
    return next(filter(None, map(_LISTS.get, own)), None)


list_name: Callable[[type], str | None] = lru_cache(maxsize=1024)(_list_name)


def declared(composite: Any) -> Stages:
    """Its stages' names and estimators, without "drop" and "passthrough"."""
    name = list_name(type(composite))
    stages = _stages(getattr(composite, str(name), None))
    if name == "transformers":
        stages += _stages([("remainder", getattr(composite, "remainder", None))])
    return stages


def fitted(composite: Any, stages: Stages) -> Stages:
    """A `ColumnTransformer` leaves its declared stages alone, and uses fitted copies."""
    if list_name(type(composite)) != "transformers":
        return stages
    names = {name for name, _ in stages}
    return [stage for stage in _stages(getattr(composite, "transformers_", None)) if stage[0] in names]


def tree(composite: Any, stages: Stages, path: Path = ()) -> list[tuple[Path, str]]:
    """The path and class of it and of every stage under it."""
    found = [(path, type(composite).__name__)]
    for name, stage in stages:
        if list_name(type(stage)):
            found += tree(stage, declared(stage), (*path, name))
        else:
            found.append(((*path, name), type(stage).__name__))
    return found


def holds_composite(value: Any, depth: int = 4) -> bool:
    if list_name(type(value)):
        return True
    if depth and type(value) is list and value:  # An ensemble hands each task several of its members.
        return holds_composite(value[0], depth - 1)
    if not depth or not hasattr(type(value), "get_params"):
        return False
    for inner in map(getattr(value, "__dict__", {}).get, _WRAPPED):
        candidates = [each for _, each in _stages(inner)] or [inner]
        if any(holds_composite(each, depth - 1) for each in candidates):
            return True
    return False


def _stages(entries: Any) -> Stages:
    """What is malformed is left for scikit-learn to refuse."""
    return [
        (str(entry[0]), entry[1])
        for entry in (entries if isinstance(entries, _SEQUENCE) else ())
        if isinstance(entry, _SEQUENCE) and len(entry) > 1 and not isinstance(entry[1], _NO_STAGE)
    ]
