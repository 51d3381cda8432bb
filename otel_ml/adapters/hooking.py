"""Run another package's hook around a framework's function, so that the hook cannot harm the call."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Generator, Mapping
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from otel_ml.adapters.base import Patches
from otel_ml.recording import active
from otel_ml.recording.decorating import is_lazy, unconverted

Running = Generator[Mapping[str, Any] | None, Any, object]
Hook = Callable[..., Running]
Function = Callable[..., Any]
Skipped = TypeVar("Skipped", bound=Function)

_passing: ContextVar[BaseException | None] = ContextVar("otel_ml_passing", default=None)
_TARGET = "_otel_ml_target"
_MOST_KEPT = 16
# A warning's `stacklevel` skips the frames of a file so named, and thus still points at the program's line.
_SKIPPED_FILE = "<otel_ml, skipped like importlib._bootstrap>"


def is_passing(error: BaseException | None) -> bool:
    """Whether the framework or the program raised it, and not the hook that it is now in."""
    return error is not None and error is _passing.get()


def hook_into(
    owner: object, name: str, hook: Hook, patches: Patches, failed: Callable[[Exception], None]
) -> None:
    """`failed` is told of each error of the hook's own."""
    if not inspect.isgeneratorfunction(hook):
        raise TypeError(f"the hook for {name} must yield once, where the call is to happen")
    original = getattr(owner, name)
    if not callable(original) or isinstance(original, type) or is_lazy(original):
        raise TypeError(f"{name} must be a function or method, and no coroutine or generator")
    around = functools.partial(_Call, hook=hook, patches=patches, failed=failed)
    if isinstance(owner, type):
        patches.replace(owner, name, _in_class(owner, name, around))
    elif inspect.ismodule(owner) and isinstance(original, FunctionType):
        _redirect(original, around(_copy_of(original)), patches)
    else:
        patches.replace(owner, name, _as_function(around(original), owner, name))


def _skipped(function: Skipped) -> Skipped:
    function.__code__ = function.__code__.replace(co_filename=_SKIPPED_FILE)
    return unconverted(function)


class _Call:
    """Calls `original` inside the hook. A pickle of it only calls `original`, and needs no otel-ml."""

    def __init__(
        self, original: Function, hook: Hook, patches: Patches, failed: Callable[[Exception], None]
    ) -> None:
        self.original, self.hook, self._patches, self._failed = original, hook, patches, failed

    @_skipped
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        running: Running | None = None
        if self._patches.active and not (active.compiling is not None and active.compiling()):
            try:
                running = self.hook(*args, **kwargs)
                if (changes := next(running)) is not None:
                    args, kwargs = _changed(self.original, args, kwargs, changes)
            except StopIteration:  # It returned, and so leaves this call alone.
                running = None
            except Exception as error:
                self._failed(error)
        if running is None:
            return self.original(*args, **kwargs)
        try:
            result = self.original(*args, **kwargs)
        except BaseException as error:
            _resume(running, None, error, self._failed)
            raise
        _resume(running, result, None, self._failed)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.original,)


def _as_function(call: _Call, owner: object, name: str) -> Function:
    """It looks like the original, but is named for where it is put, since pickle looks it up by that."""

    def hooked(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    functools.update_wrapper(_skipped(hooked), call.original)
    vars(hooked).update(_signature_of(call.original))
    if isinstance(owner, type):
        hooked.__module__, hooked.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    elif inspect.ismodule(owner):
        hooked.__module__, hooked.__qualname__ = owner.__name__, name
    return hooked


def _signature_of(function: Function) -> dict[str, inspect.Signature]:
    """As an attribute, for `getfullargspec`, which does not look through `__wrapped__`."""
    try:
        return {"__signature__": inspect.signature(function)}
    except (TypeError, ValueError):  # A compiled function may have none.
        return {}


def _in_class(owner: type, name: str, around: Callable[[Function], _Call]) -> object:
    found = vars(owner).get(name)
    if isinstance(found, FunctionType):
        return _as_function(around(found), owner, name)
    if type(found) is staticmethod or type(found) is classmethod:
        return type(found)(_as_function(around(found.__func__), owner, name))
    return _Lookup(owner, name, around)


class _Lookup:
    """Stands for a method that is inherited or is no plain function, and hooks whatever a lookup gives.

    A subclass may inherit it from elsewhere, and scikit-learn's descriptors hide a method from some models.
    """

    def __init__(self, owner: type, name: str, around: Callable[[Function], _Call]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._own = vars(owner).get(name)
        self._made: dict[int, Function] = {}  # By the id of the function, which each keeps alive.

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        found = self._unhooked(instance, kind or type(instance))
        if isinstance(found, MethodType):
            return MethodType(self._hooked(found.__func__), found.__self__)
        if not callable(found):
            return found
        if instance is None or found is self._unhooked(None, type(instance)):  # It is not bound.
            return self._hooked(found)
        call = self._around(found)  # It is bound in a way of its own, as a compiled method is.
        call.hook = functools.partial(call.hook, instance)
        return _as_function(call, None, self._name)

    def _unhooked(self, instance: object, kind: type) -> Any:
        if self._own is None:
            owner: Any = self._owner
            return getattr(super(owner, kind if instance is None else instance), self._name)
        bind = getattr(type(self._own), "__get__", None)
        return self._own if bind is None else bind(self._own, instance, kind)

    def _hooked(self, function: Function) -> Function:
        if (hooked := self._made.get(id(function))) is None:
            if len(self._made) >= _MOST_KEPT:  # A descriptor may make a new function for each lookup.
                self._made.clear()
            hooked = self._made[id(function)] = _as_function(self._around(function), self._owner, self._name)
        return hooked

    def __reduce__(self) -> tuple[Any, ...]:
        """For a class that is pickled by value. The first item of a list of one is what it replaced."""
        parents = (vars(each)[self._name] for each in self._owner.__mro__[1:] if self._name in vars(each))
        return operator.getitem, ([next(parents) if self._own is None else self._own], 0)


def _resume(
    running: Running, result: object, raised: BaseException | None, failed: Callable[[Exception], None]
) -> None:
    """Let the hook finish. Whatever it does with what the call `raised`, that goes on as it was."""
    traceback, token = None if raised is None else raised.__traceback__, _passing.set(raised)
    try:
        running.send(result) if raised is None else running.throw(raised)
        running.close()
        raise RuntimeError("a hook must yield only once")
    except StopIteration:
        pass
    except BaseException as error:
        # A generator turns a StopIteration into a RuntimeError.
        if error is not raised and not (isinstance(raised, StopIteration) and error.__cause__ is raised):
            if not isinstance(error, Exception):
                raise
            failed(error)
    finally:
        _passing.reset(token)
        if raised is not None:
            raised.__traceback__ = traceback


def _changed(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], changes: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Each argument is replaced where the caller put it. Raises TypeError for one that does not fit."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    by_place = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][: len(args)]
    args = (
        *(changes.get(name, given) for name, given in zip(by_place, args, strict=False)),
        *args[len(by_place) :],
    )
    kwargs = kwargs | {name: value for name, value in changes.items() if name not in by_place}
    signature.bind_partial(*args, **kwargs)
    return args, kwargs


def _copy_of(function: FunctionType) -> Function:
    parts = function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    copy = FunctionType(*parts)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    copy.__annotations__ = function.__annotations__
    vars(copy).update(vars(function))
    return copy


def _redirect(function: FunctionType, target: _Call, patches: Patches) -> None:
    """Change the function itself, since a program may have imported it by name before the run began."""
    code, defaults = function.__code__, function.__kwdefaults__
    forwarding = _forwarding(code)

    def restore() -> None:
        if function.__code__ is forwarding:
            function.__code__, function.__kwdefaults__ = code, defaults

    for name, value in {"__wrapped__": target.original, **_signature_of(function)}.items():
        patches.replace(function, name, value)
    function.__kwdefaults__ = {**(defaults or {}), _TARGET: target}
    function.__code__ = forwarding
    patches.on_undo(restore)


def _forwarding(like: CodeType) -> CodeType:
    """Code that passes its call on. To fit a closure, it must name as many outer variables as that has."""
    outer = "".join(f"cell_{number}, " for number in range(len(like.co_freevars)))
    source = f"""
def enclose({outer}):
    def forward(*args, {_TARGET}, **kwargs):
        return {_TARGET}(*args, **kwargs)
        ({outer})
    return forward
"""
    namespace: dict[str, Any] = {}
    exec(compile(source, _SKIPPED_FILE, "exec"), namespace)
    code: CodeType = namespace["enclose"](*like.co_freevars).__code__
    return code.replace(co_name=like.co_name)
