"""CRC32C without a compiler.

A CRC is linear: it is the XOR of what each byte contributes, and that depends only on the byte and on its
distance from the end. So a block of bytes takes one table look-up and one reduction.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

_BLOCK = 256
_CHUNK = 1 << 16  # Keeps the temporaries in the processor's cache.
_ONES = 0xFFFFFFFF


@cache
def _tables() -> NDArray[np.uint32]:
    """Row k holds what each byte contributes when k bytes follow it."""
    tables = np.empty((_BLOCK, 256), np.uint32)
    first = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        first = (first >> 1) ^ ((first & 1) * np.uint32(0x82F63B78))
    tables[0] = first
    for k in range(1, _BLOCK):
        tables[k] = first[tables[k - 1] & 255] ^ (tables[k - 1] >> 8)
    return tables


@cache
def _rows(*distances: int) -> list[list[int]]:
    return [_tables()[distance].tolist() for distance in distances]


def _extend_bytewise(state: int, data: bytes) -> int:
    (table,) = _rows(0)
    for byte in data:
        state = table[(state ^ byte) & 255] ^ (state >> 8)
    return state


def _contributions(blocks: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """What each row of `blocks` leaves of a state that was zero."""
    row_starts = np.arange(blocks.shape[1] - 1, -1, -1, dtype=np.intp) * 256
    result: NDArray[np.uint32] = np.bitwise_xor.reduce(_tables().take(blocks + row_starts), axis=1)
    return result


def _extend_blockwise(state: int, blocks: NDArray[np.uint8]) -> int:
    width = blocks.shape[1]
    a, b, c, d = _rows(width - 1, width - 2, width - 3, width - 4)
    for block in _contributions(blocks).tolist():
        state = a[state & 255] ^ b[state >> 8 & 255] ^ c[state >> 16 & 255] ^ d[state >> 24] ^ block
    return state


def crc32c(data: bytes | NDArray[np.uint8], value: int = 0, /) -> int:
    """The CRC32C of `data`, continued from `value`."""
    state, whole = value ^ _ONES, len(data) - len(data) % _BLOCK
    for start in range(0, whole, _CHUNK):
        blocks = np.frombuffer(data, np.uint8, min(_CHUNK, whole - start), start).reshape(-1, _BLOCK)
        state = _extend_blockwise(state, blocks)
    return _extend_bytewise(state, bytes(data[whole:])) ^ _ONES


@cache
def _crc_of_zeros(length: int) -> int:
    return crc32c(bytes(length))


def crc32c_each(chunks: Sequence[bytes], /) -> list[int]:
    """The CRC32C of each of many short chunks."""
    width = max(map(len, chunks), default=0)
    if not 0 < width <= _BLOCK:
        return list(map(crc32c, chunks))
    # Zeros in front contribute nothing.
    padded = np.frombuffer(b"".join([chunk.rjust(width, b"\0") for chunk in chunks]), np.uint8)
    parts = _contributions(padded.reshape(-1, width)).tolist()
    return [part ^ _crc_of_zeros(len(chunk)) for part, chunk in zip(parts, chunks, strict=True)]
