"""All that recording needs of an ordinary CPU tensor, for the price of looking at it once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from otel_ml.tensors import _host
from otel_ml.tensors._sources import is_tensor
from otel_ml.tensors._summarize import span_in_host
from otel_ml.tensors.summary import Summary

_TYPES = {kind: np.dtype(kind).str for kind in "efd"}


class Glance(NamedTuple):
    array: Any
    span: _host.Span
    shape: tuple[int, ...]
    values: NDArray[Any] | None


class _Memory:
    """Lets NumPy copy from an address. `Tensor.numpy` would forbid resizing the tensor for good."""

    def __init__(self, address: int, shape: tuple[int, ...], kind: str) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": _TYPES[kind],
            "data": (address, True),
        }


def glance(array: Any, *, values: bool) -> Glance | None:
    """As `shape_of` and `to_numpy` would answer; or None if they have to be asked."""
    if not is_tensor(array) or not (span := span_in_host(array)):
        return None
    address, _, kind = span
    shape, copy = tuple(map(int, array.shape)), None
    if values:
        if kind == "H" or not array.is_contiguous():
            return None
        copy = np.array(_Memory(address, shape, kind), order="C")
    return Glance(array, span, shape, copy)


def summarize_glanced(glances: Sequence[Glance]) -> list[Summary]:
    """The arrays must not have changed since."""
    return _host.summarize_each([each.span for each in glances], glances)
