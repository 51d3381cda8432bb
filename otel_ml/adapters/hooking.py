"""Run another package's hook around a framework's function, so that the hook cannot harm the call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Mapping
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

from otel_ml.adapters.base import Patches
from otel_ml.recording import active
from otel_ml.recording.decorating import is_lazy, unconverted

Running = Generator[Mapping[str, Any] | None, Any, object]
Hook = Callable[..., Running]
Function = Callable[..., Any]

_passing: ContextVar[BaseException | None] = ContextVar("otel_ml_passing", default=None)
_TARGET = "_otel_ml_target"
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
    found = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
    binding = type(found) if isinstance(found, staticmethod | classmethod) else None
    original = found.__func__ if isinstance(found, staticmethod | classmethod) else getattr(owner, name)
    if not callable(original) or isinstance(original, type) or is_lazy(original):
        raise TypeError(f"{name} must be a function or method, and no coroutine or generator")
    if inspect.ismodule(owner) and isinstance(original, FunctionType):
        _redirect(original, _hooked(_copy_of(original), hook, patches, failed), patches)
    else:
        wrapper = _hooked(original, hook, patches, failed)
        patches.replace(owner, name, binding(wrapper) if binding else wrapper)


def _hooked(original: Function, hook: Hook, patches: Patches, failed: Callable[[Exception], None]) -> Any:
    def hooked(*args: Any, **kwargs: Any) -> Any:
        running: Running | None = None
        if patches.active and not (active.compiling is not None and active.compiling()):
            try:
                running = hook(*args, **kwargs)
                if (changes := next(running)) is not None:
                    args, kwargs = _changed(original, args, kwargs, changes)
            except StopIteration:  # It returned, and so leaves this call alone.
                running = None
            except Exception as error:
                failed(error)
        if running is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            _resume(running, None, error, failed)
            raise
        _resume(running, result, None, failed)
        return result

    hooked.__code__ = hooked.__code__.replace(co_filename=_SKIPPED_FILE)
    return unconverted(functools.update_wrapper(hooked, original))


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


def _redirect(function: FunctionType, target: Any, patches: Patches) -> None:
    """Change the function itself, since a program may have imported it by name before the run began."""
    code, defaults = function.__code__, function.__kwdefaults__
    forwarding = _forwarding(code)

    def restore() -> None:
        if function.__code__ is forwarding:
            function.__code__, function.__kwdefaults__ = code, defaults

    patches.replace(function, "__wrapped__", target.__wrapped__)  # For its signature and its source.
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
