"""What an adapter has seen of a loop, and has yet to tell it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from otel_ml import _cost

if TYPE_CHECKING:
    from otel_ml.recording.loop import Loop

Deferred = tuple[Any, ...]  # A function, and its arguments.
Reader = Callable[[list[Any]], list[Deferred]]


class Deferral:
    """Between a model's kernels, our code runs with cold caches, and costs ten times what it does in a batch.

    While this is `on`, the loop's own thread only adds to a tape. Any thread may `read` that into calls,
    and make them in order.
    """

    def __init__(self, loop: Loop, read: Reader, on_end: Callable[[], None]) -> None:
        self.loop, self._read, self._on_end = loop, read, on_end
        self.tape: list[Any] = []
        self._calls: deque[Deferred] = deque()
        self.on = True
        self._source = loop.latest.source if loop.latest is not None else None

    def catch_up(self) -> None:
        calls, source = self._calls, self._source
        with self.loop.recorder.lock, _cost.measured():
            read = self._read(taken := self.tape[:])
            del self.tape[: len(taken)]
            calls += read
            if source is not None:
                source.remembered = True  # It was live then, though its loop may have been left since.
            replaying, self.loop.replaying = self.loop.replaying, True
            try:
                while calls:
                    function, *arguments = calls.popleft()
                    function(*arguments)
            finally:
                self.loop.replaying = replaying
                if source is not None:
                    source.remembered = False

    def end(self) -> None:
        """The loop is up to date, and is told of everything at once again."""
        was_on, self.on = self.on, False
        self.catch_up()
        if was_on:
            self._on_end()
