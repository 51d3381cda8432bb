"""A call as a block, as a stream that runs in turns, and around a function."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from typing import Any, TypeVar

from otel_ml.recording import active
from otel_ml.recording.components import calls
from otel_ml.recording.components.calls import (
    MAX_TRAIL,
    Call,
    begin,
    current,
    end,
    innermost,
    is_inside,
    make_innermost,
)
from otel_ml.recording.components.declaring import Component
from otel_ml.recording.decorating import GeneratorScopes, is_lazy, like, resumable, unconverted
from otel_ml.telemetry.stamps import now

Function = TypeVar("Function", bound=Callable[..., Any])


class Block:
    """One call. Entering gives it, or None if nothing is recorded."""

    __slots__ = ("_call", "_component", "_owner", "_size")

    def __init__(
        self, component: Component, mode: str | None = None, size: int | None = None, owner: object = None
    ) -> None:
        self._component, self._size, self._owner = component.in_mode(mode), size, owner

    def __enter__(self) -> Call | None:
        self._call = call = begin(self._component)
        if call is not None:
            call.size, call.owner = self._size, self._owner
        return call

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._call is not None:
            end(self._call, error)


class Stream:
    """One call that begins now, and is open only inside `with` it: in whichever thread or task that is.

    It ends with `close`, or with an exception that leaves such a turn.
    """

    def __init__(
        self, component: Component, mode: str | None = None, size: int | None = None, owner: object = None
    ) -> None:
        self._call = None
        outside = innermost()
        self._call = call = Block(component, mode, size, owner).__enter__()
        if call is not None:
            self._ledger = call.series.ledger
            self._other = outside, call.context if call.before is None else call.before
            self._swap()
        self._turns = 0

    def __enter__(self) -> Call | None:
        if self._call is not None:
            self._turns += 1
            if self._turns == 1:
                self._swap()
        return self._call

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._turns:
            self._turns -= 1
            if not self._turns:
                self._swap()
        if error is not None:
            self.close(error)

    def yielded(self) -> None:
        if (call := self._call) is not None and not call.first_item:
            call.first_item, call.notable = now(), True

    def close(self, error: BaseException | None = None) -> None:
        call, self._call = self._call, None
        if call is not None:
            end(call, error)

    __del__ = close

    def _swap(self) -> None:
        """What the stream leaves open between two turns is no business of its consumer's."""
        (call, context), self._other = self._other, (innermost(), calls.get_context())
        make_innermost(call)
        if self._ledger.tracing.shared:
            calls.attach(context)


class Carried:
    """The call that is open now, for another thread to work inside, with nothing else of this one's."""

    def __init__(self) -> None:
        self._call = current()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (call := self._call) is None:
            return function(*args, **kwargs)
        outside, context = innermost(), calls.get_context()
        make_innermost(call)
        calls.attach(call.context)
        try:
            return function(*args, **kwargs)
        finally:
            make_innermost(outside)
            calls.attach(context)


def record(
    component: Component,
    start: int,
    end: int,
    *,
    outer: Call | None,
    error: str | None = None,
    size: int | None = None,
) -> Call | None:
    """A call that is over already, with its times by `now`. It may be the `outer` of others."""
    if (run := active.run) is None or (outer is not None and outer.series.ledger is not run.components):
        return None
    ledger, call = run.components, Call()
    call.series = ledger.find(component, outer)
    call.start, call.end, call.error, call.size = start, max(start, end), error, size
    call.trail, call.context = ([], calls.get_context()) if outer is None else (outer.trail, outer.context)
    call.outer, call.before, call.owner = outer, None, None
    call.kept, call.silent, call.notable = False, False, True
    if outer is not None:
        call.anchor = outer.anchor
        if outer.kept and ledger.tracing.has_room(call):
            call.kept = ledger.tracing.span_of(call).is_recording()
        elif len(call.trail) < MAX_TRAIL:
            call.trail.append(call)
    ledger.finish(call, None)
    return call


def timed(component: Component, function: Function, *, once: bool = False) -> Function:
    """With `once` it is a method, and one that is reached from another of its object's is no further call."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(timed(component, function.__func__))
    first = int(once or _takes_self(function))

    # These name only functions and classes, so that cloudpickle can send them to another process.
    def plain(*args: Any, **kwargs: Any) -> Any:
        call = begin(component, args[0] if once and args else None)
        if call is None:
            return function(*args, **kwargs)
        try:
            if call.kept:
                call.size = batch_size(args[first:], kwargs)
            result = function(*args, **kwargs)
        except BaseException as error:
            end(call, error)
            raise
        end(call)
        return result

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        call = begin(component, args[0] if once and args else None)
        if call is None:
            return await function(*args, **kwargs)
        try:
            if call.kept:
                call.size = batch_size(args[first:], kwargs)
            result = await function(*args, **kwargs)
        except BaseException as error:
            end(call, error)
            raise
        end(call)
        return result

    @unconverted
    def scopes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> GeneratorScopes:
        if once and args and is_inside(current(), args[0]):
            return GeneratorScopes()
        stream = Stream(component, None, batch_size(args[first:], kwargs), args[0] if once and args else None)
        turn: AbstractContextManager[Any] = stream
        return GeneratorScopes(closing(stream), turn, stream.yielded)

    def disguised(*args: Any, **kwargs: Any) -> Any:
        """Another decorator has made a plain function of it, which may yet return what is still to run."""
        whole, turn, _ = found = scopes(args, kwargs)
        with turn:
            result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            return _awaited(result, found)
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            return resumable(lambda: result, lambda *arguments: found)[inspect.isasyncgen(result)]()
        with whole:
            return result

    lazy = is_lazy(inspect.unwrap(function))
    return like(function, disguised if lazy else plain, coroutine, *resumable(function, scopes))


async def _awaited(coroutine: Awaitable[Any], scopes: GeneratorScopes) -> Any:
    with scopes.whole, scopes.turn:
        return await coroutine


@unconverted
def batch_size(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int | None:
    """Where it is plain to see: the first argument is a list or an array, or a mapping of arrays."""
    batch: Any = args[0] if args else next(iter(kwargs.values()), None)
    with suppress(Exception):  # The value is the user's, and so are the ways in which it can fail.
        if isinstance(batch, list):
            return len(batch)
        if isinstance(batch, Mapping):
            batch = next(iter(batch.values()))
        # Only the class is asked at first, as an instance may make up attributes. A lazy table has no int.
        if hasattr(type(batch), "shape") and type(size := batch.shape[0]) is int:
            return size
    return None


def _takes_self(function: Callable[..., Any]) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    unbound = code is not None and code.co_argcount > 0 and not inspect.ismethod(function)
    return unbound and code is not None and code.co_varnames[0] in ("self", "cls")
