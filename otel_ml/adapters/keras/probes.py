"""Take the notes that diagnosis needs while a model trains: sums that show a NaN, and rows of activations.

Compiled code cannot be asked on some steps only, so it gives both on every step, and both are kept small.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from otel_ml.adapters import evidence
from otel_ml.adapters.keras import arrays, private
from otel_ml.adapters.keras.hearing import here
from otel_ml.adapters.keras.notes import Activation, Kind, Note, Rows, Variables
from otel_ml.telemetry.step import TRAIN

_ROWS = 128
_BY_OUTPUT = ("relu", "relu6", "tanh", "sigmoid")


def is_training() -> bool:
    return bool(here.tapes) if here.listener is None else getattr(here.listener, "mode", None) == TRAIN


def of_gradients(variables: Variables, gradients: Sequence[Any]) -> list[Note]:
    sums = _sums([each.values if isinstance(each, Rows) else each for each in gradients])
    return [] if sums is None else [Note(Kind.GRADIENT_SUMS, variables, [sums])]


def of_values(layer: str | None, values: Any) -> list[Note]:
    """Of a layer's outputs, or with None, of the batch."""
    floats = [each for _, each in arrays.leaves("", values) if "float" in str(each.dtype)]
    sums = _sums(floats)
    return [] if sums is None else [Note(Kind.VALUE_SUMS, layer, [sums])]


def _sums(tensors: Sequence[Any]) -> Any:
    """One vector. A sum is finite only if all its terms are."""
    if not tensors or not all(map(_is_dense, tensors)):
        return None
    on_cpu = [private.view_on_cpu(each) for each in tensors]
    if all(each is not None for each in on_cpu):  # An eager operation of TensorFlow's takes far longer.
        with np.errstate(all="ignore"):
            return np.array([each.sum(dtype=np.float32) for each in on_cpu])
    if all(hasattr(each, "detach") for each in tensors):
        return keras.ops.stack([each.detach().float().sum() for each in tensors])
    return keras.ops.stack([keras.ops.sum(keras.ops.cast(each, "float32")) for each in tensors])


def _is_dense(tensor: Any) -> bool:
    sparse = getattr(tensor, "is_sparse", False) or hasattr(tensor, "nse") or hasattr(tensor, "dense_shape")
    return not sparse and "complex" not in str(tensor.dtype)


class Activations(threading.local):
    """Follows the layers of a model as they return."""

    def __init__(self) -> None:
        self._layer: str | None = None  # The last with weights,
        self._channels_first = False
        self._latest: list[Activation] = []  # and the activations that no such layer has followed.

    def model_returned(self) -> None:
        self._layer, self._latest = None, []

    def layer_returned(self, layer: Any, outputs: Any) -> Iterator[Note]:
        values = arrays.first_array(outputs)
        is_cell = hasattr(layer, "state_size") and not hasattr(layer, "cell")
        if is_cell or isinstance(layer, keras.Model):
            return
        if layer.weights:
            for each in self._latest:
                each.is_output = False
            self._layer, self._latest = layer.name, []
            self._channels_first = getattr(layer, "data_format", None) == "channels_first" or (
                getattr(layer, "axis", None) == 1
            )
        if (kind := _activation_of(layer)) is None or not _has_units(values):
            return
        shape, first = list(values.shape), self._channels_first
        rows = evidence.rows_of([shape[0], *shape[2:], shape[1]] if first else shape, _ROWS)
        about = Activation(layer.name, kind, self._layer, axis=1 if first else -1)
        self._latest.append(about)
        sample = keras.ops.stop_gradient(values)[(rows[0], slice(None), *rows[1:]) if first else rows]
        yield Note(Kind.UNITS, about, (), [sample])


def _activation_of(layer: Any) -> str | None:
    if isinstance(layer, keras.layers.ReLU):
        return None if layer.negative_slope else "relu"
    function = getattr(layer, "activation", None)
    return next((name for name in _BY_OUTPUT if function is getattr(keras.activations, name)), None)


def _has_units(values: Any) -> bool:
    known = any(arrays.leaves("", values)) and getattr(values.shape, "rank", 1) is not None
    return known and len(values.shape) > 1
