"""Put something around a call without showing in its warnings, its tracebacks or its pickle."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from operator import itemgetter
from typing import Any

from otel_ml._faults import contain
from otel_ml.recording.components import Component
from otel_ml.recording.components.calls import begin, end
from otel_ml.recording.components.scopes import batch_size


class Guard:
    """For the length of one call, gives a variable a value and is inside `block`."""

    __slots__ = ("_block", "_token", "_value", "_variable")

    def __init__(
        self, variable: ContextVar[Any], value: object, block: AbstractContextManager[Any] | None = None
    ) -> None:
        self._variable, self._value, self._block = variable, value, block

    def __enter__(self) -> None:
        if self._block is not None:
            self._block.__enter__()
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: Any) -> None:
        self._variable.reset(self._token)
        if self._block is not None:
            self._block.__exit__(*error)

    def returned(self, result: Any) -> Any:
        """What the caller gets."""
        return result


class Timing(Guard):
    """A call of a component, which is `owner`'s. The `batch` is measured only for a span that is kept."""

    __slots__ = ("_batch", "_call", "_component", "_owner")

    def __init__(
        self, variable: ContextVar[Any], value: object, component: Component, owner: object, batch: object
    ) -> None:
        self._variable, self._value = variable, value
        self._component, self._owner, self._batch = component, owner, batch

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)
        self._call = call = begin(self._component)
        if call is not None:
            call.owner = self._owner
            if call.kept:
                call.size = size_of(self._batch)

    def __exit__(self, *error: Any) -> None:
        if self._call is not None:
            end(self._call, error[1])
        self._variable.reset(self._token)


def first_of(args: list[Any], kwargs: dict[str, Any], skip: int = 0) -> Any:
    """A call's first argument, however it was passed."""
    return args[skip] if len(args) > skip else next(iter(kwargs.values()), None)


def size_of(batch: object) -> int | None:
    """To a pipeline, a tuple is a batch too."""
    return len(batch) if type(batch) is tuple else batch_size((batch,), {})


# It is given a call's arguments, and may replace some. None lets the call through.
Choose = Callable[[list[Any], dict[str, Any]], Guard | None]


class StandIn:
    """Answers for `__wrapped__`, and is pickled as that: cloudpickle sends whole classes elsewhere."""

    __wrapped__: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), ((self.__wrapped__,),)


class Guarded(StandIn):
    def __init__(self, function: Callable[..., Any], choose: Choose) -> None:
        self.__wrapped__, self._choose = function, choose

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments, guard = list(args), None
        try:
            guard = self._choose(arguments, kwargs)
        except Exception as error:
            contain(error, "timing a pipeline")
        try:
            if guard is None:
                return self.__wrapped__(*arguments, **kwargs)
            with guard:
                result = self.__wrapped__(*arguments, **kwargs)
                try:
                    return guard.returned(result)
                except Exception as error:
                    contain(error, "timing a pipeline")
                    return result
        except BaseException as error:
            # Model selection quotes tracebacks in its warnings. From Python 3.11, this takes our frame out.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    # A warning's `stacklevel` skips only frames whose file name holds these two words. Without them, what
    # a stage blames on its caller would be blamed on us, and filters by module would stop matching.
    __call__.__code__ = __call__.__code__.replace(co_filename="<otel_ml, skipped like importlib._bootstrap>")
