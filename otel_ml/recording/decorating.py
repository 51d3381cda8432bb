"""Put a context manager around a function, a coroutine or a generator, keeping its kind and signature."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar, cast

from otel_ml.recording import active

Function = TypeVar("Function", bound=Callable[..., Any])
Wrapper = Callable[..., Any]
Scope = AbstractContextManager[object]

_OF_CACHE = ("cache_info", "cache_clear")  # Methods of `functools.lru_cache`, which `wraps` leaves behind.


class GeneratorScopes(NamedTuple):
    whole: Scope = nullcontext()  # From its first turn to its end.
    turn: Scope = nullcontext()  # Each time that it runs.
    yielded: Callable[[], None] = lambda: None


Scopes = Callable[[tuple[Any, ...], dict[str, Any]], GeneratorScopes]  # Is given the call's arguments.


def around_whole(function: Function, make: Callable[[], Scope]) -> Function:
    """A generator is inside one step from its first item to its end, but its consumer is not."""

    def scopes(*arguments: object) -> GeneratorScopes:
        step = _StepOfGenerator(make())
        return GeneratorScopes(step, step.turn)

    return _decorated(function, make, scopes)


def around_each_turn(function: Function, scope: Scope) -> Function:
    """A generator is inside the scope each time that it runs."""
    return _decorated(function, lambda: scope, lambda *arguments: GeneratorScopes(turn=scope))


def delegating(model: Function, target: Wrapper) -> Function:
    """Calls `target`, and is of the kind and signature of `model`."""

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await target(*args, **kwargs)

    return like(model, target, coroutine, *resumable(target, lambda *arguments: GeneratorScopes()))


class _Turn:
    """Makes a generator's step current while the generator runs, whichever thread or task resumes it."""

    def __init__(self) -> None:
        self._own = self._consumers = active.step.get()

    def __enter__(self) -> None:
        self._consumers = active.step.get()
        active.step.set(self._own)

    def __exit__(self, *failure: object) -> None:
        self._own = active.step.get()
        active.step.set(self._consumers)


class _StepOfGenerator:
    def __init__(self, scope: Scope) -> None:
        self._scope, self.turn = scope, _Turn()

    def __enter__(self) -> None:
        with self.turn:
            self._scope.__enter__()

    def __exit__(self, *failure: Any) -> None:
        with self.turn:
            self._scope.__exit__(*failure)


def _decorated(function: Function, make: Callable[[], Scope], scopes: Scopes) -> Function:
    if isinstance(function, staticmethod | classmethod):
        return cast(Function, type(function)(_decorated(function.__func__, make, scopes)))

    def plain(*args: Any, **kwargs: Any) -> Any:
        with make():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with make():
            return await function(*args, **kwargs)

    return like(function, plain, coroutine, *resumable(function, scopes))


def unconverted(function: Function) -> Function:
    """Inside a `tf.function`, AutoGraph would rewrite it, or warn that it cannot."""
    vars(function)["autograph_info__"] = None
    return function


def is_lazy(function: Wrapper) -> bool:
    """Whether a call of it returns what is still to run."""
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(is_kind(function) for is_kind in kinds)


def like(
    function: Function, plain: Wrapper, coroutine: Wrapper, generator: Wrapper, async_generator: Wrapper
) -> Function:
    """The wrapper of the function's kind, under its name and signature."""
    routine = inspect.isroutine(function)
    called = function if routine or isinstance(function, functools.partial) else _call_of(function)
    wrapper = plain
    if inspect.iscoroutinefunction(called):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(called):
        wrapper = generator
    elif inspect.isasyncgenfunction(called):
        wrapper = async_generator
    # An object's fields are its state, of which a copy would go stale.
    functools.update_wrapper(wrapper, function, updated=functools.WRAPPER_UPDATES if routine else ())
    if routine:
        vars(wrapper).update({name: getattr(function, name) for name in _OF_CACHE if hasattr(function, name)})
    return cast(Function, wrapper)


def _call_of(target: Wrapper) -> Any:
    return type(target).__call__ if isinstance(target, type) else target.__call__  # type: ignore[operator]


def resumable(function: Wrapper, scopes: Scopes) -> tuple[Wrapper, Wrapper]:
    """Wrappers for `function`, should it be a generator or an async one."""

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner, (whole, turn, yielded) = function(*args, **kwargs), scopes(args, kwargs)
        resume, sent = inner.send, None
        with whole:
            while True:
                with turn:
                    try:
                        items = [resume(sent)]  # Taken out again, to keep nothing of it alive.
                    except StopIteration as stop:
                        return stop.value
                yielded()
                try:
                    resume, sent = inner.send, (yield items.pop())
                except GeneratorExit:
                    with turn:
                        inner.close()
                    raise
                except BaseException as thrown:
                    resume, sent = inner.throw, thrown

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner, (whole, turn, yielded) = function(*args, **kwargs), scopes(args, kwargs)
        resume, sent = functools.partial(_first_turn, inner), None
        with whole:
            while True:
                with turn:
                    try:
                        items = [await resume(sent)]
                    except StopAsyncIteration:
                        return
                yielded()
                try:
                    resume, sent = inner.asend, (yield items.pop())
                except GeneratorExit:
                    with turn:
                        await inner.aclose()
                    raise
                except BaseException as thrown:
                    resume, sent = inner.athrow, thrown

    return generator, async_generator


def _first_turn(inner: AsyncGenerator[Any, Any], sent: Any) -> Any:
    """Hide it from the event loop, which at its end would close it while its wrapper is doing so too."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return inner.asend(sent)
    finally:
        sys.set_asyncgen_hooks(*hooks)
