"""Data loaders and checkpoints: the program waits, and whatever runs inside is not its model."""

from __future__ import annotations

from typing import Any

import torch

from otel_ml.adapters.pytorch.batches import count_parts, size_of_batch
from otel_ml.adapters.pytorch.context import Context
from otel_ml.adapters.pytorch.models import ByIdentity
from otel_ml.adapters.pytorch.wrapping import End
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Source
from otel_ml.telemetry.stamps import CHECKPOINT, DATA, now


class LoadsAndSaves:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sources: ByIdentity[Source] = ByIdentity()

    def iterate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`iter(loader)`, which starts the workers."""
        if (loop := self._busy_loop()) is None:
            return None
        loop.wait_begins(DATA, start := now())

        def end(iterator: Any, error: BaseException | None) -> None:
            loop.opened(start, now())
            if error is None:
                if (old := self._sources.get(iterator)) is not None:
                    old.exhausted = True  # Persistent workers reuse their iterator.
                size = vars(args[0]).get("batch_size") or getattr(args[0].batch_sampler, "batch_size", None)
                self._sources.set(iterator, Source(iterator, size if isinstance(size, int) else None))

        return end

    def fetch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if (loop := self._busy_loop()) is None:
            return None
        source = self._sources.get(args[0]) or self._sources.set(args[0], Source(args[0], None))
        loop.wait_begins(DATA, start := now(), source)

        def end(batch: Any, error: BaseException | None) -> None:
            if isinstance(error, StopIteration):
                loop.exhausted(start, now(), source)
                return
            work = loop.fetched(start, now(), source, size=size_of_batch(batch, source.batch_size))
            work.parts = count_parts(batch)
            if self._context.habits.blind and not torch.is_grad_enabled():
                work.unseen = True
            if isinstance(error, Exception):
                work.error = type(error).__name__

        return end

    def save(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if self._context.run.current() is None and self._context.run.loops.thread.loop is None:
            return None  # Nothing is being trained here: it may be a cache, or a pickled tensor.
        if (loop := self._busy_loop()) is None:
            return None
        loop.wait_begins(CHECKPOINT, start := now())
        return lambda result, error: loop.aside(CHECKPOINT, start, now())

    def _busy_loop(self) -> Loop | None:
        nesting = self._context.nesting
        nesting.busy = nesting.mute = True
        return self._context.loop()
