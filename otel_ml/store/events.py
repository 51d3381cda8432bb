"""Tensors as the `Event` messages of smdebug's event files."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from otel_ml.collections import ModeKeys
from otel_ml.store import tfrecord
from otel_ml.store.checksum import Buffer, crc32c, crc32c_each
from otel_ml.store.limits import MAX_MESSAGE_FIELDS, MAX_RECORD_BYTES, MAX_TEXT_BYTES
from otel_ml.store.protobuf import bytes_field, double_field, int_field

REDUCTION_PREFIX = "smdebug/reductions/"

# TensorFlow's numbers for them.
DTYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype("<f4"),
    2: np.dtype("<f8"),
    3: np.dtype("<i4"),
    4: np.dtype("u1"),
    5: np.dtype("<i2"),
    6: np.dtype("i1"),
    8: np.dtype("<c8"),
    9: np.dtype("<i8"),
    10: np.dtype("?"),
    17: np.dtype("<u2"),
    18: np.dtype("<c16"),
    19: np.dtype("<f2"),
    22: np.dtype("<u4"),
    23: np.dtype("<u8"),
}
# Those that smdebug can read, narrowest first.
_READABLE = {DTYPES[number]: number for number in (10, 4, 3, 9, 19, 1, 2, 18)}
_FLOAT64 = 2
_MAX_DIMENSIONS = 32  # What NumPy 1 can read.
_ROOM_FOR_NAMES = 1 << 20
_pack_double = struct.Struct("<d").pack


class Stamp(NamedTuple):
    """The bytes that all records of a step share: those before the tensor, and those after it."""

    before: bytes
    after: bytes


def stamp(mode: ModeKeys, mode_step: int, global_step: int, time_ns: int) -> Stamp:
    metadata = _plugin(b"mode_step", mode_step) + _plugin(b"mode", mode.value)
    before = double_field(1, time_ns / 1e9) + int_field(2, global_step)
    return Stamp(before, bytes_field(9, metadata) + tfrecord.SEAL_TAG)


def storable(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in a form that smdebug reads. Raises ValueError if there is none."""
    if array.dtype.kind in "SUT" or (array.dtype == object and all(isinstance(x, str) for x in array.flat)):
        return _storable_text(array)
    dtype = array.dtype if array.dtype in _READABLE else _widened(array)
    if array.size * dtype.itemsize > MAX_RECORD_BYTES - _ROOM_FOR_NAMES:
        raise ValueError("a record holds at most 2 GiB")
    if array.ndim > _MAX_DIMENSIONS:
        raise ValueError(f"a record has at most {_MAX_DIMENSIONS} dimensions")
    if dtype is array.dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def encode_tensor(name: str, array: NDArray[Any], stamp: Stamp) -> tuple[Buffer, Buffer, Buffer]:
    """The record of a storable array, in pieces, so that the values are not copied."""
    content: Buffer
    if array.dtype.kind == "U":
        content = b"".join(bytes_field(8, text.encode(errors="replace")) for text in array.tolist())
        number = None
    else:
        content, number = np.ascontiguousarray(array).reshape(-1).view(np.uint8), _READABLE[array.dtype]
    header, lead = _lead(name, number, array.shape, len(content), len(stamp.before), len(stamp.after))
    start = stamp.before + lead
    crc = crc32c(stamp.after, crc32c(content, crc32c(start)))
    return header + start, content, stamp.after + tfrecord.trailer(crc)


class ReductionPlan:
    """All that is constant in the records of a set of reductions, which repeat from step to step."""

    def __init__(self, keys: tuple[tuple[str, tuple[str, ...]], ...], before: int, after: int) -> None:
        self.names = [f"{REDUCTION_PREFIX}{op}/{name}" for name, ops in keys for op in ops]
        parts = [_lead(name, _FLOAT64, (), 8, before, after) for name in self.names]
        self._headers = [header for header, _ in parts]
        self._leads = [lead for _, lead in parts]
        self.sizes = [tfrecord.record_size(header) for header in self._headers]

    def encode(self, reductions: Mapping[str, Mapping[str, float]], stamp: Stamp) -> bytes:
        values = map(_pack_double, chain.from_iterable([by_op.values() for by_op in reductions.values()]))
        payloads = list(map(b"".join, zip(repeat(stamp.before), self._leads, values, repeat(stamp.after))))
        trailers = tfrecord.trailers(crc32c_each(payloads))
        return b"".join(chain.from_iterable(zip(self._headers, payloads, trailers, strict=True)))


def plan_reductions(reductions: Mapping[str, Mapping[str, float]], stamp: Stamp) -> ReductionPlan:
    keys = tuple([(name, tuple(by_op)) for name, by_op in reductions.items()])
    return _cached_plan(keys, len(stamp.before), len(stamp.after))


_cached_plan = lru_cache(maxsize=8)(ReductionPlan)


def _lead(
    name: str, dtype: int | None, shape: tuple[int, ...], size: int, before: int, after: int
) -> tuple[bytes, bytes]:
    """A record's header, and its payload from the stamp up to the `size` bytes of values."""
    encoded = name.encode(errors="backslashreplace")
    header, ahead, behind = _around_name(len(encoded), dtype, shape, size, before, after)
    return header, ahead + encoded + behind


@lru_cache(maxsize=1 << 12)
def _around_name(
    name_size: int, dtype: int | None, shape: tuple[int, ...], size: int, before: int, after: int
) -> tuple[bytes, bytes, bytes]:
    tensor = bytes_field(2, b"".join(bytes_field(2, int_field(1, length)) for length in shape))
    if dtype is not None:
        tensor = int_field(1, dtype) + tensor + bytes_field(4, b"", size)
    behind = bytes_field(8, tensor, size)
    rest = name_size + len(behind) + size + after
    more = rest - len(tfrecord.SEAL_TAG)
    ahead = bytes_field(5, bytes_field(1, bytes_field(1, b"", name_size), more), more)
    return tfrecord.header(before + len(ahead) + rest + 4), ahead, behind


def _plugin(name: bytes, number: int) -> bytes:
    return bytes_field(1, bytes_field(1, name) + bytes_field(2, b"%d" % number))


def _widened(array: NDArray[Any]) -> np.dtype[Any]:
    dtype = array.dtype
    if dtype.newbyteorder("<") in _READABLE:
        return dtype.newbyteorder("<")
    if dtype.kind == "u" and dtype.itemsize == 8 and array.max(initial=0) < 2**63:
        return np.dtype("<i8")
    # bfloat16 and the 8-bit floats say only through casting what they are.
    wider = ("<i4", "<i8", "<f4", "<f8", "<c16")
    for casting in ("safe", "same_kind"):
        for candidate in wider if casting == "safe" else wider[-2:]:
            if dtype.kind not in "mM" and np.can_cast(dtype, candidate, casting):
                return np.dtype(candidate)
    raise ValueError(f"its dtype, {dtype}, is neither a number nor text")


def _storable_text(array: NDArray[Any]) -> NDArray[Any]:
    if array.size >= MAX_MESSAGE_FIELDS:
        raise ValueError(f"a record holds fewer than {MAX_MESSAGE_FIELDS} strings")
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.ravel().tolist()]
    if 4 * len(texts) * max(map(len, texts), default=0) > MAX_TEXT_BYTES:
        raise ValueError(f"a record holds at most {MAX_TEXT_BYTES >> 20} MiB of text")
    return np.array(texts, dtype=str)
