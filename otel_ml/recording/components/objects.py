"""Mark a callable that is no plain function: a loaded model, a bound method, a cached or compiled function.

A function around it would lose its type, its attributes and its way of binding, so an object stands for it.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from otel_ml.recording.components.declaring import Component
from otel_ml.recording.components.scopes import timed
from otel_ml.recording.decorating import is_lazy

METHOD_MAKERS = (functools.singledispatchmethod, functools.partialmethod)  # Only what they bind is callable.

# Python looks these up in the class, and tells by them what an object can do.
_PROTOCOLS = (
    "__len__", "__bool__", "__iter__", "__getitem__", "__setitem__", "__delitem__", "__contains__",
    "__enter__", "__exit__", "__aenter__", "__aexit__", "__or__", "__ror__",
)  # fmt: skip

_set = object.__setattr__


def timed_callable(declared: Component, target: Any, once: bool = False) -> Any:
    """A wrapper for a plain function, and a stand-in for anything else."""
    is_plain = type(target) is FunctionType or isinstance(target, staticmethod | classmethod)
    return timed(declared, target, once=once) if is_plain else stand_in(declared, target, once)


def stand_in(declared: Component, target: Any, once: bool = False) -> Any:
    """`once` is as for `timed`."""
    call = timed(declared, target, once=once) if callable(target) else None
    binds = hasattr(type(target), "__get__") and type(target) is not MethodType
    marked = _class_for(type(target), binds, call is not None and is_lazy(call))(declared, target, call)
    _set(marked, "_otel_ml_once", once)
    if binds:
        _set(marked, "_otel_ml_method", timed(declared, _as_method(target), once=once))
    return marked


class _Marked:
    """It passes `isinstance` as its target does, which is how a torch module finds its parts."""

    __wrapped__: Any
    _otel_ml_declared: Component
    _otel_ml_call: Callable[..., Any]
    _otel_ml_once = False

    def __init__(self, declared: Component, target: Any, call: Callable[..., Any] | None) -> None:
        _set(self, "__wrapped__", target)
        _set(self, "_otel_ml_declared", declared)
        _set(self, "_otel_ml_call", call)
        _set(self, "__module__", getattr(target, "__module__", None))

    __dict__ = property(attrgetter("__wrapped__.__dict__"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._otel_ml_call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":  # The target's own would lose the mark.
            raise AttributeError(name)
        found = getattr(target := self.__wrapped__, name)
        if type(found) is MethodType and found.__self__ is target and type(found.__func__) is FunctionType:
            return MethodType(_keeping_mark(found.__func__), self)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __copy__(self) -> Any:
        return stand_in(self._otel_ml_declared, copy.copy(self.__wrapped__), self._otel_ml_once)

    def __reduce_ex__(self, protocol: object) -> str | tuple[Any, ...]:
        """Under a decorator, it has taken its target's name."""
        name = str(getattr(self, "__qualname__", ""))
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return stand_in, (self._otel_ml_declared, self.__wrapped__, self._otel_ml_once)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __str__(self) -> str:
        return str(self.__wrapped__)


class _MarkedDescriptor(_Marked):
    """The target still binds in its own way: a `tf.function` keeps a graph for each instance."""

    _otel_ml_method: Callable[..., Any]

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        if (bound := self.__wrapped__.__get__(instance, kind)) is self.__wrapped__:
            return self
        if instance is None:
            return stand_in(self._otel_ml_declared, bound, self._otel_ml_once)
        call = MethodType(self._otel_ml_method, instance)
        return _class_for(type(bound), False, False)(self._otel_ml_declared, bound, call)


def _new_class(kind: Any, binds: bool, lazy: bool) -> type[_Marked]:
    def forwarded(name: str) -> property:
        return property(lambda self: getattr(self.__wrapped__, name, None))

    names = [name for name in _PROTOCOLS if any(name in vars(each) for each in kind.__mro__)]
    members = {name: forwarded(name) for name in (*names, "__doc__")}
    if kind is not BuiltinFunctionType:  # torch.compile would look it up in its table, and refuse it.
        members["__class__"] = forwarded("__class__")
    if lazy:  # A framework that inspects `__call__` must find the coroutine or the generator.
        members["__call__"] = property(attrgetter("_otel_ml_call"))
    return type(kind.__name__, (_MarkedDescriptor if binds else _Marked,), members)


_class_for: Callable[[type, bool, bool], type[_Marked]] = functools.lru_cache(maxsize=256)(_new_class)


def _as_method(target: Any) -> Callable[..., Any]:
    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return target.__get__(self, type(self))(*args, **kwargs)

    model = target.func if isinstance(target, METHOD_MAKERS) else target
    return functools.update_wrapper(method, model, updated=())


@functools.lru_cache(maxsize=1024)
def _keeping_mark(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method that returns its object, as `model.eval()` does, returns the marked one."""

    def method(self: _Marked, /, *args: Any, **kwargs: Any) -> Any:
        result = function(self.__wrapped__, *args, **kwargs)
        return self if result is self.__wrapped__ else result

    return functools.wraps(function)(method)
