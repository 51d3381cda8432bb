"""`steps`: each turn of a loop is a step."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from otel_ml._faults import contain
from otel_ml.collections import ModeKeys
from otel_ml.recording.api import DATA, begin_step, end_step, mode_name

if TYPE_CHECKING:
    from otel_ml.recording.run import MarkedStep

__all__ = ["steps"]

Batch = TypeVar("Batch")


class Turns(Generic[Batch]):
    """One run through the batches.

    Not a generator: an async one would learn too late that its loop was left, and either would keep a batch.
    """

    def __init__(self, batches: Any, mode: str) -> None:
        self._step: MarkedStep | None = None
        self._batches, self._mode = batches, mode
        self._iterator: Any = None

    def __iter__(self) -> Turns[Batch]:
        return self

    def __aiter__(self) -> Turns[Batch]:
        return self

    def __next__(self) -> Batch:
        with self:
            if self._iterator is None:
                self._iterator = iter(self._batches)
            return next(self._iterator)  # type: ignore[no-any-return]

    async def __anext__(self) -> Batch:
        with self:
            if self._iterator is None:
                self._iterator = aiter(self._batches)
            return await anext(self._iterator)  # type: ignore[no-any-return]

    def __enter__(self) -> None:
        """End the step, and begin the next with the wait for its batch."""
        previous = self._step
        end_step(previous, None)
        self._step = step = begin_step(self._mode, True)
        if step is not None and previous is not None:
            step.start = previous.end
        DATA.__enter__()

    def __exit__(self, kind: type[BaseException] | None, *failure: object) -> None:
        DATA.__exit__(kind, None, None)
        step = self._step
        if step is None:
            return
        counts = kind not in (StopIteration, StopAsyncIteration)
        try:
            due = counts and step.run.recorder.lane(step.mode).number(step)
            step.fetching = not counts  # So that even a Ctrl-C here cannot make a step of it.
            if due:
                step.run.look_before(step)
            if counts and step.run.profiling.alert():
                step.run.profiling.step_begins(step)
        except Exception as error:
            contain(error, "beginning a step")
        if kind is not None:
            self._step = None
            end_step(step, kind, counts)

    def close(self) -> None:
        """The loop was left. If an error left one of the step's phases, that is why."""
        step, self._step = self._step, None
        if step is not None:
            step.left = True
            end_step(step, step.phase_error)

    __del__ = close


class Steps(Generic[Batch]):
    """What `steps` returns: as long as the batches, and as often iterable, by `for` or `async for`."""

    def __init__(self, batches: Iterable[Batch] | AsyncIterable[Batch], mode: str) -> None:
        self._batches: Any = batches
        self._mode = mode
        self._begun: Turns[Batch] | None = None  # By `next`.

    def __iter__(self) -> Turns[Batch]:
        return self._begun or Turns(self._batches, self._mode)

    __aiter__ = __iter__

    def __next__(self) -> Batch:
        self._begun = self.__iter__()
        return next(self._begun)

    def close(self) -> None:
        if self._begun is not None:
            self._begun.close()

    def __len__(self) -> int:
        return len(self._batches)

    def __bool__(self) -> bool:
        return True


def steps(batches: Iterable[Batch] | AsyncIterable[Batch], mode: ModeKeys | str = "train") -> Steps[Batch]:
    """Make each turn of a loop a step, with the wait for its batch as the phase `data`."""
    return Steps(batches, mode_name(mode))
