"""The values of NumPy and SciPy arrays, of every type and layout."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_ml.tensors._values import CHUNK_SIZE, Chunk, Values, memory_order, pieces, unbroadcast, widen

Converter = Callable[[NDArray[Any]], Chunk]


def from_dense(array: NDArray[Any], owner: str) -> Values:
    """`owner` names what the user passed, should it hold something other than numbers."""
    mask = np.ma.getmaskarray(array) if is_masked(array) else None
    array = np.asarray(array)
    if array.dtype.kind == "O":
        array = from_objects(array, owner, mask)
    convert = _converter(array.dtype, owner)
    magnitudes = convert is _magnitudes
    if mask is not None:
        return Values(lambda: map(convert, _unmasked(array, mask)), magnitudes=magnitudes)
    repeats = 1
    if not array.flags.c_contiguous:
        shape, repeats = unbroadcast(array.shape, array.strides)
        array = array[tuple(map(slice, shape))].transpose(memory_order(array.strides))
    if convert is _as_is and array.flags.c_contiguous:
        return Values(lambda: [_as_is(array)], repeats=repeats)
    return Values(lambda: map(convert, pieces(array, CHUNK_SIZE)), repeats=repeats, magnitudes=magnitudes)


def from_sparse(matrix: Any) -> Values:
    matrix = copy.copy(matrix)  # Asking about its format stores the answer on the matrix.
    if matrix.format in ("csr", "csc", "bsr") and matrix.has_canonical_format:
        stored = matrix.data[: matrix.indptr[-1]]
    else:
        if matrix.format != "coo" or not matrix.has_canonical_format:
            matrix = matrix.tocoo(copy=True)
            matrix.sum_duplicates()
        stored = matrix.data
    zeros = math.prod(map(int, matrix.shape)) - stored.size
    return from_dense(stored, type(matrix).__name__)._replace(zeros=zeros)


def is_masked(array: NDArray[Any]) -> bool:
    """Whether it carries a mask. Plain arrays are ruled out first, since NumPy imports `ma` on first use."""
    return type(array) is not np.ndarray and np.ma.getmask(array) is not np.ma.nomask


def from_objects(array: NDArray[Any], owner: str, mask: NDArray[Any] | None = None) -> NDArray[Any]:
    """Convert Python numbers that NumPy keeps as objects: huge integers, fractions, a mixed data frame."""
    if mask is not None:
        array = np.where(mask, 0, array)
    kinds = set(map(type, array.flat))
    for kind in kinds:
        if not issubclass(kind, numbers.Number | np.bool_):
            holder = "" if kind.__name__ == owner else f"{owner} of "
            raise TypeError(f"expected an array of numbers, not {holder}{kind.__name__}")
    if any(issubclass(kind, complex | np.complexfloating) for kind in kinds):
        return array.astype(np.complex128)
    return np.fromiter(map(_to_float, array.flat), np.float64, array.size).reshape(array.shape)


def _to_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _converter(dtype: np.dtype[Any], owner: str) -> Converter:
    if dtype.isnative and ((dtype.char in "efd" and dtype.isbuiltin == 1) or _is_bfloat16(dtype)):
        return _as_is
    if dtype.names is None:
        if np.can_cast(dtype, np.float32):
            return lambda piece: _cast(piece, np.float32)
        if dtype.kind == "f" or np.can_cast(dtype, np.float64):
            return lambda piece: _cast(piece, np.float64)
        if dtype.kind == "c" or np.can_cast(dtype, np.complex128):
            return _magnitudes
    content = "text" if dtype.kind in "SUT" else dtype
    raise TypeError(f"expected an array of numbers, not {owner} of {content}")


def _is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def _as_is(piece: NDArray[Any]) -> Chunk:
    return piece.ravel().view(np.uint16) if _is_bfloat16(piece.dtype) else piece.ravel()


def _cast(piece: NDArray[Any], dtype: type) -> Chunk:
    return piece.astype(dtype, order="C").ravel()


def _magnitudes(piece: NDArray[Any]) -> Chunk:
    flat = _cast(piece, np.complex64 if piece.itemsize <= 8 else np.complex128)
    magnitudes: Chunk = np.hypot(widen(flat.real), widen(flat.imag))
    return magnitudes


def _unmasked(array: NDArray[Any], mask: NDArray[Any]) -> Iterator[NDArray[Any]]:
    for piece, hidden in zip(pieces(array, CHUNK_SIZE), pieces(mask, CHUNK_SIZE), strict=True):
        yield piece[~hidden]
