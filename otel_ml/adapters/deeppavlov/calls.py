"""Times a chainer's call and each component's, in training as in inference."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from otel_ml.adapters.base import Patches
from otel_ml.adapters.deeppavlov import models
from otel_ml.adapters.deeppavlov.configs import Profiling
from otel_ml.adapters.stages.guards import Guard, Guarded
from otel_ml.adapters.stages.hooks import Hooks
from otel_ml.adapters.stages.naming import Path
from otel_ml.recording.components import Block, Component, current
from otel_ml.recording.components.scopes import batch_size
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
        if "pipe" not in kwargs:
            return None
        own, outer, block = args[0], scope.get(), None
        chainer = models.owner_of(own)
        if outer.chainer is chainer:
            inner = outer._replace(profiling=models.config_of(chainer).profiling or outer.profiling)
        else:
            # What is given the right answers serves nobody.
            scored = kwargs["pipe"] is own.train_pipe and current() is None
            inner, block = self._begin(chainer, outer.mode or (EVAL if scored else None), _size(args[1:], {}))
        if not inner.path:
            inner = inner._replace(names=models.names_in(chainer))
        kwargs["pipe"] = _timed_pipe(kwargs["pipe"], own.train_pipe, inner)
        return Guard(scope, inner, block)

    def trains(self, chainer: Any, size: int | None = None) -> Guard:
        inner, block = self._begin(chainer, TRAIN, size)
        return Guard(scope, inner._replace(learners={}), block)

    def trains_on_batch(self, chainer: Any, args: list[Any], kwargs: dict[str, Any]) -> Guard:
        inner, block = self._begin(chainer, TRAIN, _size(args, kwargs))
        names, learners = models.names_in(chainer), {}
        for step, entry in zip(
            models.steps_of(chainer, len(chainer.train_pipe)), chainer.train_pipe, strict=True
        ):
            if hasattr(type(entry[2]), "train_on_batch"):
                learners.setdefault(id(entry[2]), names[(step,)])
                self._learning.add(type(entry[2]), _LEARNING)
        return Guard(scope, inner._replace(learners=learners), block)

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

    def _begin(self, chainer: Any, mode: str | None, size: int | None) -> tuple[Scope, Block]:
        profiling = models.config_of(chainer).profiling or scope.get().profiling
        profiling = profiling or models.default_profiling(chainer, self._for_all)
        block = Block(_component(models.name_of(chainer), profiling), mode, size, chainer)
        return Scope(chainer, profiling=profiling), block

    def _learns(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> Guard | None:
        outer = scope.get()
        if (name := (outer.learners or {}).get(id(args[0]))) is None:
            return None
        block = Block(_component(name, outer.profiling), TRAIN, _size(args[1:], kwargs), args[0])
        return Guard(scope, Scope(profiling=outer.profiling), block)


def _timed_pipe(pipe: list[Any], whole: list[Any], inner: Scope) -> list[Any]:
    """The pipe for inference is a part of the `whole` one, which gives the positions."""
    steps = models.steps_of(inner.chainer, len(whole))
    positions = {
        (id(outputs), id(component)): step for step, (_, outputs, component) in zip(steps, whole, strict=True)
    }
    timed = []
    for inputs, outputs, component in pipe:
        path = (*inner.path, positions.get((id(outputs), id(component)), ""))
        call = (
            Guarded(component.__call__, partial(_calls, component, path, inner))
            if callable(component)
            else None
        )
        timed.append((inputs, outputs, component if call is None else SimpleNamespace(__call__=call)))
    return timed


def _calls(component: Any, path: Path, outer: Scope, args: list[Any], kwargs: dict[str, Any]) -> Guard:
    name = outer.names.get(path) or models.kind_of(component)
    block = Block(_component(name, outer.profiling), None, _size(args, kwargs), component)
    return Guard(scope, Scope(component, path, outer.names, outer.profiling), block)


def _size(args: list[Any], kwargs: dict[str, Any]) -> int | None:
    """DeepPavlov's batches are often tuples."""
    return len(args[0]) if args and type(args[0]) is tuple else batch_size(tuple(args[:1]), kwargs)


@lru_cache(maxsize=1024)
def _component(name: str, profiling: Profiling | None) -> Component:
    if profiling is None:
        return Component(name, histogram=None)
    return Component(name, profiling.buckets, profiling.histogram)
