"""Have the functions that Keras makes for its steps give notes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras

from otel_ml.adapters.base import BaseAdapter, Patches, at_work
from otel_ml.adapters.keras import hearing, private
from otel_ml.adapters.keras.capture import Capture
from otel_ml.adapters.keras.hearing import here, safely
from otel_ml.adapters.keras.notes import Note
from otel_ml.adapters.keras.taps import Taps
from otel_ml.adapters.wrapping import wrap
from otel_ml.telemetry.stamps import DATA, now
from otel_ml.telemetry.step import EVAL, PREDICT, TRAIN

Function = Callable[..., Any]
VERBS = {TRAIN: "train", EVAL: "test", PREDICT: "predict"}

# Each with the run whose collections chose its tensors, if any did.
_made: weakref.WeakKeyDictionary[Function, weakref.ref[Capture] | None] = weakref.WeakKeyDictionary()


class Functions:
    def __init__(self, adapter: BaseAdapter, capture: Capture, trainer: type) -> None:
        self._adapter, self._capture, self._trainer = adapter, capture, trainer
        self.backend: str = keras.backend.backend()
        self._taps = Taps(capture, _tracer_of(self.backend))

    def install(self, patches: Patches) -> None:
        self._taps.install(patches)
        if self.backend == "torch":
            wrap(patches, self._trainer, "make_train_function", self._make_on_torch("train_function"))
            wrap(patches, self._trainer, "make_test_function", self._make_on_torch("test_function"))
            if (iterator := private.epoch_iterator()) is not None:
                wrap(patches, iterator, "__next__", _fetch)
        elif hasattr(self._trainer, "_make_function"):
            wrap(patches, self._trainer, "_make_function", self._make)

    def prepare(self, model: Any, mode: str, patches: Patches) -> None:
        """A function that was compiled before our patches, or for other collections, is made anew."""
        tensorflow: Any = at_work.get("tensorflow")
        if tensorflow is not None:
            tensorflow.keras_takes_over(patches if self.backend == "tensorflow" else None)
        if self.backend != "torch" and not hasattr(self._trainer, "_make_function"):
            self._adapter.missing(
                "`Trainer._make_function`", "`fit` records no batch sizes, and on JAX no gradients"
            )
        name, activations = f"{VERBS[mode]}_function", self._capture.wants_activations
        function = getattr(model, name, None)
        if function is not None and (activations or mode != PREDICT) and private.is_stock_function(function):
            chooser = _made.get(function)
            if function not in _made or (activations and (chooser is None or chooser() is not self._capture)):
                getattr(model, f"make_{name}")(force=True)
                self.remember(model, mode)

    def remember(self, model: Any, mode: str) -> None:
        function = getattr(model, f"{VERBS[mode]}_function", None)
        if function is not None and function not in _made:
            _made[function] = weakref.ref(self._capture) if self._capture.wants_activations else None

    def _make(self, original: Function, model: Any, step: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self.backend == "jax":
            from otel_ml.adapters.keras import on_jax

            def make(step: Function) -> Any:
                return original(model, step, *args, **kwargs)

            return on_jax.make_function(
                make, model, step, self._taps, scores=not kwargs.get("concatenate_outputs")
            )
        taps = self._taps

        @functools.wraps(step)
        def tapped(data: Any) -> Any:
            logs = step(data)
            taps.batch_done(data)
            return logs

        return original(model, tapped, *args, **kwargs)

    def _make_on_torch(self, name: str) -> Function:
        taps = self._taps

        def make(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
            before, result = getattr(model, name), original(model, *args, **kwargs)
            if (function := getattr(model, name)) is not before:
                setattr(model, name, functools.wraps(function)(lambda data: function(_announced(data, taps))))
            return result

        return make


def _tracer_of(backend: str) -> hearing.Tracer:
    if backend == "jax":
        from otel_ml.adapters.keras import on_jax

        return on_jax.tracer
    return hearing.tensorflow_tracer if backend == "tensorflow" else _torch_tracer


def _torch_tracer() -> list[Note] | None:
    """Outside Keras's loops the notes are let go: any other loop on torch is the PyTorch adapter's."""
    return [] if here.listener is None else None


def _announced(batches: Any, taps: Taps) -> Any:
    """Keras asks for the next batch when it is done with the last."""
    for data in batches:
        yield data
        taps.batch_done(data)


def _fetch(original: Function, iterator: Any) -> Any:
    start, batch = now(), original(iterator)
    if here.listener is not None:
        safely(here.listener.stamp, DATA, start, now())
    return batch
