"""The three estimators that are made of stages, and which stages each has."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from otel_ml.adapters.stages.naming import Path

# Where each lists its stages.
_LISTS = {"Pipeline": "steps", "FeatureUnion": "transformer_list", "ColumnTransformer": "transformers"}
# Where searches, ensembles and other wrappers keep what they wrap.
_WRAPPED = ("estimator", "estimators", "final_estimator", "regressor")


@lru_cache(maxsize=1024)
def list_name(kind: type) -> str | None:
    """None for a class that is no composite."""
    own = (each.__name__ for each in kind.__mro__ if str(each.__module__).startswith("sklearn."))
    return next(filter(None, map(_LISTS.get, own)), None)


def is_composite(estimator: Any) -> bool:
    return _list_of(estimator) is not None


def _list_of(estimator: Any) -> str | None:
    kind: type = type(estimator)
    return list_name(kind)


def declared(estimator: Any) -> list[tuple[str, Any]]:
    """Its stages' names and estimators, without "drop" and "passthrough". Empty for a plain estimator."""
    name = _list_of(estimator)
    if name is None:
        return []
    stages = _stages(getattr(estimator, name, None))
    if name == "transformers":
        stages += _stages([("remainder", getattr(estimator, "remainder", None))])
    return stages


def fitted(estimator: Any) -> list[tuple[str, Any]]:
    """A `ColumnTransformer` leaves what it was given alone, and uses fitted copies."""
    stages = declared(estimator)
    if _list_of(estimator) != "transformers":
        return stages
    names = {name for name, _ in stages}
    return [stage for stage in _stages(getattr(estimator, "transformers_", None)) if stage[0] in names]


def tree(estimator: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """The path and class of it and of every stage under it."""
    yield path, type(estimator).__name__
    for name, stage in declared(estimator):
        yield from tree(stage, (*path, name))


def holds_composite(value: Any, depth: int = 4) -> bool:
    if is_composite(value):
        return True
    if not depth or not hasattr(type(value), "get_params"):
        return False
    for inner in map(getattr(value, "__dict__", {}).get, _WRAPPED):
        candidates = [each for _, each in _stages(inner)] or [inner]
        if any(holds_composite(each, depth - 1) for each in candidates):
            return True
    return False


def _stages(entries: Any) -> list[tuple[str, Any]]:
    """What is malformed is left for scikit-learn to refuse."""
    if not isinstance(entries, list | tuple):
        return []
    return [
        (str(entry[0]), entry[1])
        for entry in entries
        if isinstance(entry, list | tuple)
        and len(entry) > 1
        and not (entry[1] is None or isinstance(entry[1], str | type))
    ]
