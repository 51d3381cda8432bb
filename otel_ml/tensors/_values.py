"""An array's values as the kernels take them: flat chunks in host memory, in no particular order."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Contiguous and in native byte order: float16, float32, float64, or uint16 for the bits of bfloat16.
Chunk = NDArray[Any]

# Values converted at a time. A few float64 copies of that many still fit the second-level cache.
CHUNK_SIZE = 1 << 15

MAX_DENSE_SIZE = 1 << 23  # 32 MiB of float32.


class Values(NamedTuple):
    chunks: Callable[[], Iterable[Chunk]]
    zeros: int = 0  # How many a sparse array leaves out.
    repeats: int = 1  # How often a broadcast array shows each value.
    magnitudes: bool = False

    def doubles(self) -> Iterator[NDArray[np.float64]]:
        """The chunks as float64, none of them empty or above `CHUNK_SIZE`."""
        for chunk in self.chunks():
            for piece in pieces(chunk, CHUNK_SIZE):
                yield widen(piece)


def pieces(array: Any, limit: int) -> Iterator[Any]:
    """Cut a NumPy array or a tensor into views of 1 to `limit` values. The cuts depend on its shape alone."""
    size = math.prod(array.shape)
    if size <= limit:
        if size:
            yield array
        return
    rows = array.shape[0]
    step = limit // (size // rows)
    for start in range(0, rows, step or 1):
        yield from pieces(array[start : start + step] if step else array[start], limit)


def memory_order(strides: Sequence[int]) -> list[int]:
    """The order of axes that walks through memory with the fewest jumps."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def unbroadcast(shape: Sequence[int], strides: Sequence[int]) -> tuple[list[int], int]:
    """The shape without the axes that only repeat values, and how often they repeat each."""
    distinct = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
    return distinct, math.prod(shape) // math.prod(distinct) if all(shape) else 1


def from_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    wide = bits.astype(np.uint32, order="C")
    wide <<= np.uint32(16)
    return wide.view(np.float32)


def widen(chunk: NDArray[Any]) -> NDArray[np.float64]:
    if chunk.dtype == np.uint16:
        chunk = from_bfloat16(chunk)
    wide = chunk.astype(np.float64, copy=False)
    if chunk.dtype == np.float32 and _flushes_subnormals():
        bits = chunk.view(np.int32)
        magnitude = bits & 0x7FFFFFFF
        wide = np.where(magnitude < 1 << 23, np.copysign(magnitude * 2.0**-149, bits), wide)
    return wide


def _flushes_subnormals() -> bool:
    """Whether this thread's arithmetic takes them for zero, as after `torch.set_flush_denormal(True)`."""
    return sys.float_info.min / 2 == 0


def check_dense_size(shape: Sequence[int]) -> None:
    """Refuse to fill in the zeros of a sparse array that would then be large."""
    size = math.prod(map(int, shape))
    if size > MAX_DENSE_SIZE:
        raise ValueError(
            f"a sparse array of {size:,} values is not made dense: the limit is {MAX_DENSE_SIZE:,}"
        )
