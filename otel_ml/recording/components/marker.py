"""`component`: mark a stage of a pipeline by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, overload

from otel_ml.collections import ModeKeys
from otel_ml.recording import active
from otel_ml.recording.components.calls import Call, begin, end, innermost
from otel_ml.recording.components.classes import mark_class
from otel_ml.recording.components.declaring import DURATION, Component
from otel_ml.recording.components.objects import METHOD_MAKERS, timed_callable
from otel_ml.recording.components.scopes import timed

__all__ = ["component"]

Marked = TypeVar("Marked", bound="Callable[..., Any] | property | functools.cached_property[Any]")

# They can be marked, but not called.
_DESCRIPTORS = (classmethod, property, functools.cached_property, *METHOD_MAKERS)


class ComponentMarker:
    """What `component` returns. One may be entered from several threads or tasks at once."""

    __slots__ = ("_component", "_entered", "_named")

    def __init__(self, component: Component, named: bool = True) -> None:
        self._component, self._named = component, named
        self._entered: dict[Call, None] = {}

    def __enter__(self) -> None:
        if not self._named:
            raise ValueError('as a context manager, a component needs a name: component("tokenize")')
        if (call := begin(self._component)) is not None:
            self._entered[call] = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if entered := self._entered:
            call = innermost()
            while call is not None and call not in entered:
                call = call.outer
            # A generator may be closed by a task other than the one that ran it.
            call = call or next(reversed(list(entered)), None)
            if call is not None and entered.pop(call, False) is None:
                end(call, error)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, marked: Marked) -> Marked:
        declared = self._component
        if not (callable(marked) or isinstance(marked, _DESCRIPTORS)):
            raise TypeError(f"component takes a function or a class, not {marked!r:.80}")
        if not self._named:
            declared = declared.named(_name_of(marked))
        if isinstance(marked, type):
            mark_class(declared, marked, self._named)
            return cast(Marked, marked)
        return cast(Marked, _mark(declared, marked))

    def __reduce__(self) -> tuple[Any, ...]:
        return ComponentMarker, (self._component, self._named)


@overload
def component(
    name: str | None = None,
    buckets: Iterable[float] | None = None,
    *,
    histogram: str = DURATION,
    mode: ModeKeys | str | None = None,
) -> ComponentMarker: ...
@overload
def component(
    name: Marked,
    buckets: Iterable[float] | None = None,
    *,
    histogram: str = DURATION,
    mode: ModeKeys | str | None = None,
) -> Marked: ...
def component(name: Any = None, buckets: Any = None, *, histogram: Any = DURATION, mode: Any = None) -> Any:
    """Time a stage of a pipeline: as a decorator of a function, class or generator, or as a context manager.

    Components nest, and the outermost names the pipeline. Every call counts in `ml.component.duration`.

    Args:
        name: By default, that of the function or class.
        buckets: The histogram's upper bounds, in seconds and in rising order.
        histogram: The name of a further histogram to count the calls in, which then has the `buckets`.
        mode: "train", "eval" or "predict". By default that of the component or step around it, or "predict".

    Raises:
        ValueError: It names the argument and what that allows.
    """
    if name.__class__ is str and buckets is None and mode is None and histogram is DURATION:
        compiling = active.compiling is not None and active.compiling()
        return ComponentMarker(_UNSEEN if compiling else _plainly_named(name))
    if name is None or callable(name) or isinstance(name, _DESCRIPTORS):
        marker = ComponentMarker(Component("unnamed", buckets, histogram, mode), named=False)
        return marker if name is None else marker(name)
    return ComponentMarker(Component(name, buckets, histogram, mode))


_UNSEEN = Component("compiled")  # Any will do, since none acts while a compiler traces the program.
_plainly_named = functools.lru_cache(maxsize=1000)(Component)


def _name_of(marked: Any) -> str:
    """`Model.predict` for a method, so that two classes' stay apart."""
    while isinstance(marked, (functools.partial, functools.cached_property, property, *METHOD_MAKERS)):
        marked = marked.fget if isinstance(marked, property) else marked.func
    if isinstance(marked, type):
        return marked.__name__
    name = getattr(marked, "__qualname__", None) or getattr(marked, "__name__", None)
    return name.rpartition("<locals>.")[2] if isinstance(name, str) else type(marked).__name__


def _mark(declared: Component, marked: Any) -> Any:
    if isinstance(marked, property):
        return marked.getter(timed(declared, marked.fget)) if marked.fget else marked
    if isinstance(marked, functools.cached_property):
        return type(marked)(timed(declared, marked.func))
    return timed_callable(declared, marked)
