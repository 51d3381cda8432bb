"""Put a context manager around a function, a coroutine or a generator, keeping its kind and signature."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

from otel_ml.recording import active

Function = TypeVar("Function", bound=Callable[..., Any])
Scope = AbstractContextManager[object]
Scopes = Callable[[], tuple[Scope, Scope]]  # For a generator's whole life, and for each turn that it runs.


def around_whole(function: Function, make: Callable[[], Scope]) -> Function:
    """A generator is inside one step from its first item to its end, but its consumer is not."""

    def scopes() -> tuple[Scope, Scope]:
        step = _StepOfGenerator(make())
        return step, step.turn

    return _decorated(function, make, scopes)


def around_each_turn(function: Function, scope: Scope) -> Function:
    """A generator is inside the scope each time that it runs."""
    return _decorated(function, lambda: scope, lambda: (nullcontext(), scope))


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

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner, (whole, turn) = function(*args, **kwargs), scopes()
        resume, sent = inner.send, None
        with whole:
            while True:
                with turn:
                    try:
                        item = resume(sent)
                    except StopIteration as stop:
                        return stop.value
                try:
                    resume, sent = inner.send, (yield item)
                except GeneratorExit:
                    with turn:
                        inner.close()
                    raise
                except BaseException as thrown:
                    resume, sent = inner.throw, thrown

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner, (whole, turn) = function(*args, **kwargs), scopes()
        resume, sent = inner.asend, None
        with whole:
            while True:
                with turn:
                    try:
                        item = await resume(sent)
                    except StopAsyncIteration:
                        return
                try:
                    resume, sent = inner.asend, (yield item)
                except GeneratorExit:
                    with turn:
                        await inner.aclose()
                    raise
                except BaseException as thrown:
                    resume, sent = inner.athrow, thrown

    wrapper: Callable[..., Any] = plain
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    return cast(Function, functools.wraps(function)(wrapper))
