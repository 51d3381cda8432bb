"""`component`: mark a stage of a pipeline by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeVar, cast, overload

from otel_ml.collections import ModeKeys
from otel_ml.recording import active
from otel_ml.recording.components.calls import Call, begin, end, innermost
from otel_ml.recording.components.declaring import DURATION, Component
from otel_ml.recording.components.objects import METHOD_MAKERS, stand_in
from otel_ml.recording.components.scopes import timed
from otel_ml.recording.decorating import delegating
from otel_ml.telemetry.step import TRAIN

__all__ = ["component"]

Marked = TypeVar("Marked", bound="Callable[..., Any] | property | functools.cached_property[Any]")

# They can be marked, but not called.
_DESCRIPTORS = (classmethod, property, functools.cached_property, *METHOD_MAKERS)
_USES = ("__call__", "predict", "predict_proba", "transform", "generate")
_FITS = ("fit", "fit_transform", "partial_fit")
_ITEMS = ("__getitem__", "__iter__", "__aiter__")  # Of a data set.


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
            declared = Component(_name_of(marked), declared.buckets, declared.histogram, declared.mode)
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
    if isinstance(marked, type):
        _mark_class(declared, marked)
        return marked
    if isinstance(marked, property):
        return marked.getter(timed(declared, marked.fget)) if marked.fget else marked
    if isinstance(marked, functools.cached_property):
        return type(marked)(timed(declared, marked.func))
    return _timed(declared, marked)


def _timed(declared: Component, marked: Any, once: bool = False) -> Any:
    is_plain = type(marked) is FunctionType or isinstance(marked, staticmethod | classmethod)
    return timed(declared, marked, once=once) if is_plain else stand_in(declared, marked, once)


def _mark_class(declared: Component, kind: type) -> None:
    """The class stays the same object, so its instances pickle and pass `isinstance` as before."""
    uses = _uses(kind)
    if not (methods := uses | _methods(kind, _FITS)):
        raise TypeError(f"component finds nothing to time in {kind.__name__}: it has no public method")
    for name, method in methods.items():
        inherits = name not in vars(kind) and type(method) is FunctionType
        function = delegating(method, _inherited(kind, name, method)) if inherits else method
        own = declared.in_mode(TRAIN) if name in _FITS else declared
        setattr(kind, name, _timed(own, function, once=True))


def _uses(kind: type) -> dict[str, Any]:
    """The methods by which it is put to work: the first of these that it has any of."""
    public = [name for name in dir(kind) if not name.startswith("_") and name not in _FITS]
    unbound = {
        name: each for name, each in vars(kind).items() if isinstance(each, staticmethod | classmethod)
    }
    return (
        _methods(kind, _USES) | {name: unbound[name] for name in _USES if name in unbound}
        or _methods(kind, [name for name in public if name in vars(kind)])
        or {name: unbound[name] for name in public if name in unbound}
        or _methods(kind, [name for name in _ITEMS if name in vars(kind)])
        or _methods(kind, public)
    )


def _methods(kind: type, names: Iterable[str]) -> dict[str, Any]:
    """Not those that a descriptor guards, which may be there for some instances only."""
    members = {name: member for each in reversed(kind.__mro__) for name, member in vars(each).items()}
    # An adapter may have put a descriptor of its own in a method's place.
    found = {
        name: getattr(members[name], "hooked_method", members[name]) for name in names if name in members
    }
    return {name: each for name, each in found.items() if _is_method(each)}


def _is_method(member: Any) -> bool:
    """Also one that a cache or a compiler has wrapped, but not one of a built-in base."""
    if isinstance(member, staticmethod | classmethod | type) or not hasattr(type(member), "__get__"):
        return False
    return isinstance(member, METHOD_MAKERS) or (callable(member) and not hasattr(member, "__objclass__"))


def _inherited(kind: Any, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Looked up at each call: a subclass may have other bases, and an adapter may patch this one."""

    def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, kind):  # A later decorator has made a copy of the class.
            return method(self, *args, **kwargs)
        return getattr(super(kind, self), name)(*args, **kwargs)

    return call
