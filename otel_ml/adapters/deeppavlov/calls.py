"""Times a chainer's call and each component's, in training as in inference."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from otel_ml.adapters.base import Patches
from otel_ml.adapters.deeppavlov import models
from otel_ml.adapters.deeppavlov.configs import Profiling
from otel_ml.adapters.stages.guards import Guard, Guarded, Timing, first_of
from otel_ml.adapters.stages.hooks import Hooks
from otel_ml.adapters.stages.naming import Path
from otel_ml.recording.components import Component, current
from otel_ml.telemetry.step import EVAL, TRAIN

_LEARNING = ("fit", "partial_fit", "train_on_batch")


class Scope(NamedTuple):
    chainer: Any = None  # The one whose call has begun, and whose components come next.
    path: Path = ()
    names: Mapping[Path, str] = {}
    profiling: Profiling | None = None
    mode: str | None = None  # For the next chainer that is called.
    learners: dict[int, str] | None = None  # While it is trained: the names of those that learn, by identity.


_OUTSIDE = Scope()
scope: ContextVar[Scope] = ContextVar("otel_ml_deeppavlov", default=_OUTSIDE)


class Calls:
    def __init__(self, patches: Patches) -> None:
        self._for_all = models.all_are_profiled()
        self._learning = Hooks(patches, lambda each: id(each) in (scope.get().learners or ()), self._learns)

    def computes(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> Guard | None:
        """It hands the chainer a pipe of stand-ins for this one call, and leaves the stored one alone."""
        if (pipe := kwargs.get("pipe")) is None:
            return None
        own, outer = args[0], scope.get()
        chainer = models.owner_of(own)
        begun = outer.chainer is chainer
        profiling = self._profiling(chainer, outer, begun)
        path, names = (outer.path, outer.names) if begun else ((), {})
        steps, own_names = models.layout(own, pipe)
        inner = Scope(chainer, path, names if path else own_names, profiling)
        kwargs["pipe"] = [
            (inputs, outputs, _StandIn(component, (*path, step), inner) if callable(component) else component)
            for step, (inputs, outputs, component) in zip(steps, pipe, strict=True)
        ]
        if begun:
            return None
        # What is given the right answers serves nobody.
        mode = outer.mode or (EVAL if pipe is own.train_pipe and current() is None else None)
        return Timing(
            scope, inner, _component(own_names[()], profiling, mode), chainer, first_of(args, {}, 1)
        )

    def trains(self, chainer: Any, learners: dict[int, str], batch: object = None) -> Guard:
        profiling = self._profiling(chainer, scope.get(), begun=False)
        component = _component(models.name_of(chainer), profiling, TRAIN)
        return Timing(
            scope, Scope(chainer, profiling=profiling, learners=learners), component, chainer, batch
        )

    def trains_on_batch(self, chainer: Any, args: list[Any], kwargs: dict[str, Any]) -> Guard:
        (steps, names), learners = models.layout(chainer, chainer.train_pipe), {}
        for step, (_, _, component) in zip(steps, chainer.train_pipe, strict=True):
            if hasattr(type(component), "train_on_batch"):
                learners[id(component)] = names[(step,)]
                self._learning.add(type(component), _LEARNING)
        return self.trains(chainer, learners, first_of(args, kwargs))

    def will_be_fitted(self, component: Any, part: Mapping[str, Any]) -> None:
        """A trainer has made it from this part of the config."""
        chainer, learners = scope.get().chainer, scope.get().learners
        if learners is None or "fit_on" not in part:
            return
        if "in" in part:
            step = models.steps_of(chainer, len(chainer.train_pipe) + 1)[-1]
            name = models.names_in(chainer, component)[(step,)]
        else:  # It is never called, and must not pass for one that is.
            name = f"{models.kind_of(component)}[{part.get('id', 'fitted')}]"
        learners[id(component)] = name
        self._learning.add(type(component), _LEARNING)

    def _profiling(self, chainer: Any, outer: Scope, begun: bool) -> Profiling | None:
        asked = models.config_of(chainer).profiling or outer.profiling
        return asked if asked or begun else models.default_profiling(chainer, self._for_all)

    def _learns(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> Guard | None:
        outer = scope.get()
        if (name := (outer.learners or {}).get(id(args[0]))) is None:
            return None
        component = _component(name, outer.profiling, TRAIN)
        return Timing(scope, Scope(profiling=outer.profiling), component, args[0], first_of(args, kwargs, 1))


class _StandIn(Guarded):
    """For a component, of which a chainer uses only `__call__`."""

    def __init__(self, component: Any, path: Path, outer: Scope) -> None:
        self.__wrapped__, self._component, self._path, self._outer = (
            component.__call__,
            component,
            path,
            outer,
        )

    def _choose(self, args: list[Any], kwargs: dict[str, Any]) -> Guard:
        component, outer = self._component, self._outer
        declared = _component(outer.names.get(self._path) or models.kind_of(component), outer.profiling, None)
        inner = Scope(component, self._path, outer.names, outer.profiling)
        return Timing(scope, inner, declared, component, first_of(args, kwargs))


@lru_cache(maxsize=1024)
def _component(name: str, profiling: Profiling | None, mode: str | None) -> Component:
    if profiling is None:
        return Component(name, None, None, mode)
    return Component(name, profiling.buckets, profiling.histogram, mode)
