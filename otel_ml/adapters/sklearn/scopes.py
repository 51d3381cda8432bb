"""Where in a pipeline the code is, and so which estimators are stages just now."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from otel_ml.adapters.sklearn.composites import Stages
from otel_ml.adapters.sklearn.entries import Entry
from otel_ml.adapters.stages.naming import Path


class Roster:
    """The stages of one call of a composite. They are known by identity, which their clones inherit."""

    def __init__(self, stages: Stages) -> None:
        self._steps: dict[object, list[str]] = {}
        self._kept: list[object] = [stages]  # So that no other object gets their ids.
        for step, stage in stages:
            self._steps.setdefault(id(stage), []).append(step)
            if not hasattr(type(stage), "__sklearn_clone__"):  # Its cloning cannot be seen.
                self._steps.setdefault(type(stage), []).append(step)

    def __contains__(self, estimator: object) -> bool:
        return id(estimator) in self._steps or type(estimator) in self._steps

    def step_of(self, estimator: object) -> str | None:
        """None if it is no stage. An estimator that is listed under several names has them in turn."""
        steps = self._steps.get(id(estimator)) or self._steps.get(type(estimator))
        if steps is None:
            return None
        if len(steps) > 1:
            steps[:] = *steps[1:], steps[0]
        return steps[-1]

    def add_clone(self, step: str, clone: object) -> None:
        self._kept.append(clone)
        self._steps.setdefault(id(clone), [step])


NO_STAGES = Roster([])


class Scope(NamedTuple):
    estimator: Any = None  # Whose call this is.
    path: Path = ()
    names: Mapping[Path, str] = {}
    roster: Roster = NO_STAGES
    mode: str | None = None  # None leaves it to whatever encloses the call.
    log: list[Entry] | None = None  # Only in a worker process, where calls are noted down and sent back.
    has_marks: bool = False  # Likewise only there: the program has components of its own.


_OUTSIDE = Scope()
scope: ContextVar[Scope] = ContextVar("otel_ml_sklearn", default=_OUTSIDE)
