"""What `otel_ml.callback("keras")` returns."""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import keras

from otel_ml.adapters.base import Patches, at_work
from otel_ml.adapters.keras.fitting import Fitting
from otel_ml.adapters.keras.hearing import here, safely
from otel_ml.telemetry.step import EVAL, PREDICT, TRAIN

if TYPE_CHECKING:
    from otel_ml.adapters.keras.adapter import KerasAdapter


class Callback(keras.callbacks.Callback):
    """Records the loops that it is given to, unless they are recorded already."""

    def __init__(self) -> None:
        super().__init__()
        self._open: list[tuple[KerasAdapter, Fitting, Patches]] = []
        self._recorded: Any = None  # `self.model` would make the JAX trainer hand back its state each time.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._recorded = model

    def on_train_begin(self, logs: Any = None) -> None:
        safely(self._start, TRAIN)

    def on_test_begin(self, logs: Any = None) -> None:
        safely(self._start, EVAL)

    def on_predict_begin(self, logs: Any = None) -> None:
        safely(self._start, PREDICT)

    def on_train_end(self, logs: Any = None) -> None:
        safely(self._stop)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._open:
            safely(self._open[-1][1].batch_begins, batch)
            self._open[-1][1].batch_runs()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._open:
            safely(self._open[-1][1].batch_ran, logs)
            safely(self._open[-1][1].batch_ends)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._open:
            safely(self._open[-1][1].epoch_ends)

    on_test_end = on_predict_end = on_train_end
    on_test_batch_begin = on_predict_batch_begin = on_train_batch_begin
    on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def _start(self, mode: str) -> None:
        adapter = cast("KerasAdapter | None", at_work.get("keras"))
        if adapter is None or adapter.automatic:
            return
        frames = _frames()
        while adapter.by_callback and adapter.by_callback[-1][0] not in frames:
            adapter.by_callback[-1][1]()  # An exception ended that loop, and Keras told no callback.
        running = here.listener
        if isinstance(running, Fitting) and running.mode == mode and running.model is self._recorded:
            return  # The list holds another of us.
        patches = Patches()
        if (fitting := adapter.start(self._recorded, mode, patches)) is not None:
            self._open.append((adapter, fitting, patches))
            adapter.by_callback.append((_calling_loop(frames), self._stop))

    def _stop(self) -> None:
        if self._open:
            adapter, fitting, patches = self._open.pop()
            adapter.by_callback.pop()
            try:
                adapter.stop(fitting, None)
            finally:
                patches.undo()


def _frames() -> list[FrameType]:
    frames = [sys._getframe(1)]
    while (caller := frames[-1].f_back) is not None:
        frames.append(caller)
    return frames


def _calling_loop(frames: list[FrameType]) -> FrameType:
    return next(
        (each for each in frames if each.f_code.co_name in ("fit", "evaluate", "predict")), frames[-1]
    )
