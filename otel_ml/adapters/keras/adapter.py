"""Keras 3, on any backend: each batch of `fit`, `evaluate`, `predict` and `*_on_batch` is a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import keras

from otel_ml._cost import Stopwatch, is_sampled
from otel_ml.adapters.base import BaseAdapter, Patches
from otel_ml.adapters.keras import private
from otel_ml.adapters.keras.capture import Capture
from otel_ml.adapters.keras.fitting import Fitting
from otel_ml.adapters.keras.hearing import here, safely
from otel_ml.adapters.wrapping import wrap
from otel_ml.recording.run import Run
from otel_ml.telemetry.step import EVAL, PREDICT, TRAIN

if TYPE_CHECKING:
    from otel_ml.adapters.keras.functions import Functions

Original = Callable[..., Any]
_LOOPS = {TRAIN: ("fit", "train"), EVAL: ("evaluate", "test"), PREDICT: ("predict", "predict")}


class KerasAdapter(BaseAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self.capture = Capture.of(run)
        self.automatic = False
        self.by_callback: list[tuple[FrameType, Callable[[], None]]] = []  # Open loops, and how to end each.
        self._functions: Functions | None = None
        is_keras_3 = hasattr(keras, "Variable") and hasattr(keras, "ops")
        if is_keras_3 and (trainer := private.trainer_of(keras.Model)) is not None:
            from otel_ml.adapters.keras import functions

            self._trainer, self._functions = trainer, functions.Functions(self, self.capture, trainer)

    def instrument(self) -> None:
        if self._functions is None:
            if hasattr(keras, "Model"):
                wrap(self.patches, keras.Model, "fit", self._unsupported_fit)
            return
        self.automatic = True
        patches, callbacks = self.patches, keras.callbacks.CallbackList
        self._functions.install(patches)
        for mode, (loop, verb) in _LOOPS.items():
            wrap(patches, self._trainer, loop, partial(self._loop, mode))
            wrap(patches, self._trainer, f"{verb}_on_batch", partial(self._on_batch, mode))
            wrap(patches, callbacks, f"on_{verb}_batch_begin", partial(_batch_begin, mode))
            wrap(patches, callbacks, f"on_{verb}_batch_end", partial(_batch_end, mode))
        wrap(patches, callbacks, "on_epoch_end", _epoch_end)

    def uninstrument(self) -> None:
        while self.by_callback:
            self.by_callback[-1][1]()
        super().uninstrument()

    def watch(self, model: Any, name: str | None) -> bool:
        if is_ours := isinstance(model, keras.layers.Layer):
            self.capture.watch(model, name)
        return is_ours

    def start(self, model: Any, mode: str, patches: Patches, single: bool = False) -> Fitting | None:
        """Where nothing is patched for the whole run, what `patches` holds is needed only for this loop."""
        if self._functions is None:
            self.missing("Keras 3 trainer", "`fit` is not recorded")
            return None
        if not self.automatic and not self.by_callback:
            self._functions.install(patches)
        if isinstance(outer := here.listener, Fitting) and outer.model is model and not outer.in_callbacks:
            outer.epoch_ends()  # Keras validates before it says so.
        self._functions.prepare(model, mode, patches)
        backend = self._functions.backend
        return Fitting(self.capture, model, mode, backend, single=single, last_to_hear=self.automatic)

    def stop(self, fitting: Fitting, error: BaseException | None) -> None:
        fitting.close(error)
        if self._functions is not None:
            self._functions.remember(fitting.model, fitting.mode)

    def _unsupported_fit(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self.missing("Keras 3 trainer", "`fit` is not recorded")
        return original(*args, **kwargs)

    def _loop(self, mode: str, original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        fitting = safely(self.start, model, mode, self.patches)
        return self._closing(fitting, partial(original, model, *args, **kwargs))

    def _on_batch(self, mode: str, original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        fitting = safely(self.start, model, mode, self.patches, True)

        def run() -> Any:
            safely(fitting.batch_begins)
            fitting.batch_runs()
            result = original(model, *args, **kwargs)
            safely(lambda: fitting.batch_ran(_as_logs(model, mode, result)))
            return result

        return original(model, *args, **kwargs) if fitting is None else self._closing(fitting, run)

    def _closing(self, fitting: Fitting | None, run: Callable[[], Any]) -> Any:
        if fitting is None:
            return run()
        try:
            result = run()
        except BaseException as error:
            safely(self.stop, fitting, error)
            raise
        safely(self.stop, fitting, None)
        return result


def _fitting(mode: str) -> Fitting | None:
    """None also for a list of callbacks that is itself in one."""
    fitting = here.listener
    return (
        fitting
        if isinstance(fitting, Fitting) and fitting.mode == mode and not fitting.in_callbacks
        else None
    )


def _batch_begin(mode: str, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if (fitting := _fitting(mode)) is None:
        return original(*args, **kwargs)
    batch = args[1] if len(args) > 1 else kwargs.get("batch")
    return _around_callbacks(fitting, fitting.batch_begins, batch, original, args, kwargs, fitting.batch_runs)


def _batch_end(mode: str, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if (fitting := _fitting(mode)) is None:
        return original(*args, **kwargs)
    logs = args[2] if len(args) > 2 else kwargs.get("logs")
    return _around_callbacks(fitting, fitting.batch_ran, logs, original, args, kwargs, fitting.batch_ends)


def _around_callbacks(
    fitting: Fitting, before: Original, told: Any, original: Original, args: Any, kwargs: Any, after: Original
) -> None:
    stopwatch = is_sampled() and Stopwatch(original)
    safely(before, told)
    fitting.in_callbacks = True
    try:
        (stopwatch or original)(*args, **kwargs)
    finally:
        fitting.in_callbacks = False
    safely(after)
    if stopwatch:
        stopwatch.stop()


def _epoch_end(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if (fitting := _fitting(TRAIN)) is not None:
        safely(fitting.epoch_ends)
    return original(*args, **kwargs)


def _as_logs(model: Any, mode: str, result: Any) -> Mapping[str, Any]:
    if mode == PREDICT:
        return {"outputs": result}
    if isinstance(result, Mapping):
        return result
    values = result if isinstance(result, list) else [result]
    names = private.names_of_results(model) if len(values) > 1 else ["loss"]
    return dict(zip(names, values, strict=True)) if len(names) == len(values) else {}


def make_callback(name: str) -> Any:
    from otel_ml.adapters.keras.callback import Callback

    return Callback()
