"""Mark a class. It stays the same object, so its instances pickle and pass `isinstance` as before."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from otel_ml._faults import contain
from otel_ml.recording.components.declaring import Component
from otel_ml.recording.components.objects import METHOD_MAKERS, timed_callable
from otel_ml.recording.decorating import delegating
from otel_ml.telemetry.step import TRAIN

_USES = ("__call__", "predict", "predict_proba", "transform", "generate")
_FITS = ("fit", "fit_transform", "partial_fit")
_ITEMS = ("__getitem__", "__iter__", "__aiter__")  # Of a data set.


def mark_class(declared: Component, kind: type, named: bool) -> None:
    """A subclass's overrides are timed too: under the name if the user gave one, or else under its own."""
    if not (methods := _uses(kind) | _methods(kind, _FITS)):
        raise TypeError(f"component finds nothing to time in {kind.__name__}: it has no public method")
    for name, method in methods.items():
        inherits = name not in vars(kind) and type(method) is FunctionType
        _time(
            declared, kind, name, delegating(method, _inherited(kind, name, method)) if inherits else method
        )
    _follow_subclasses(declared, kind, tuple(methods), named)


def _time(declared: Component, kind: type, name: str, method: Any) -> None:
    setattr(
        kind, name, timed_callable(declared.in_mode(TRAIN) if name in _FITS else declared, method, once=True)
    )


def _follow_subclasses(declared: Component, base: type, names: tuple[str, ...], named: bool) -> None:
    own = vars(base).get("__init_subclass__")

    def init_subclass(kind: Any, /, **options: Any) -> None:
        (own.__get__(None, kind) if own else super(_holder(base, kind), kind).__init_subclass__)(**options)
        try:
            for name, method in _methods(kind, [name for name in names if name in vars(kind)]).items():
                _time(declared if named else declared.named(kind.__name__), kind, name, method)
        except Exception as error:
            contain(error, "marking a component's subclass")

    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[method-assign, assignment]


def _holder(base: type, kind: type) -> Any:
    """Where `kind` has `base` among its bases. A later decorator may have put a copy in its place."""
    hook = vars(base)["__init_subclass__"]
    return next(each for each in kind.__mro__[1:] if vars(each).get("__init_subclass__") is hook)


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
