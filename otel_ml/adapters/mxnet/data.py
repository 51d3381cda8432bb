"""Data loaders and checkpoints: the program waits, and whatever runs inside is not its model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from otel_ml.adapters.mxnet import private
from otel_ml.adapters.mxnet.batches import count_parts, size_of_batch
from otel_ml.adapters.mxnet.context import Context
from otel_ml.adapters.mxnet.wrapping import End
from otel_ml.recording.passes import Source
from otel_ml.telemetry.stamps import CHECKPOINT, DATA, now


class Waits:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()

    def fetch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`next(iterator)`. A `DataIter` is its own iterator, and goes round again once it is reset."""
        context, iterator = self._context, args[0]
        if (loop := context.loop()) is None:
            return None
        start = now()
        if (source := self._sources.get(iterator)) is None or source.exhausted:
            size = getattr(iterator, "batch_size", None)
            source = self._sources[iterator] = Source(iterator, size if isinstance(size, int) else None)
            context.forget_warm_up(loop)
            loop.opened(start, start)
        loop.wait_begins(DATA, start, source)

        def end(batch: Any, error: BaseException | None) -> None:
            if isinstance(error, StopIteration):
                loop.exhausted(start, now(), source)
                return
            work = loop.fetched(start, now(), source, size=size_of_batch(batch))
            work.parts = count_parts(batch)
            if isinstance(error, Exception):
                work.error = type(error).__name__

        return end

    def save(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if (loop := self._context.running_loop()) is None:
            return None
        loop.wait_begins(CHECKPOINT, start := now())
        return lambda result, error: loop.aside(CHECKPOINT, start, now())


class Epoch:
    """One run through a `DataLoader`, whose own iterator is a generator and so cannot be patched."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self.batch_size, self._batches = private.batch_size_of(loader), batches

    def fetch(self) -> Any:
        return next(self._batches)

    def batches(self, fetch: Callable[[Epoch], Any]) -> Iterator[Any]:
        while True:
            try:
                batch = fetch(self)
            except StopIteration:
                return
            yield batch
