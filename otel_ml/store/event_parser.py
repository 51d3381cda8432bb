"""Take a record of an event file apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from otel_ml.collections import ModeKeys
from otel_ml.store import tfrecord
from otel_ml.store.errors import DamagedData
from otel_ml.store.events import DTYPES
from otel_ml.store.limits import MAX_TEXT_BYTES, checked_shape
from otel_ml.store.protobuf import BYTES, FIXED32, VARINT, read_fields
from otel_ml.store.window import Window

# Each is `field number << 3 | wire type`.
_STEP, _SUMMARY, _SEAL = 2 << 3 | VARINT, 5 << 3 | BYTES, 1000 << 3 | FIXED32
_VALUE = _NAME = _PLUGIN = 1 << 3 | BYTES
_TENSOR, _METADATA = 8 << 3 | BYTES, 9 << 3 | BYTES
_DTYPE = _SIZE = 1 << 3 | VARINT
_SHAPE = _DIMENSION = _PLUGIN_TEXT = 2 << 3 | BYTES
_CONTENT, _STRING = 4 << 3 | BYTES, 8 << 3 | BYTES

_STRING_DTYPES = (0, 7)
_MAX_DESCRIPTION_BYTES = 1 << 16  # Of a shape, whose labels repeat the tensor's name, or of metadata.


class Event(NamedTuple):
    name: str
    step: int
    data: NDArray[Any]
    mode: ModeKeys
    mode_step: int


def parse(record: bytes) -> list[Event]:
    """The tensors of a framed record: one, or none if it holds something else."""
    if tfrecord.record_size(record) != len(record):
        raise DamagedData("a record is cut off")
    fields = read_fields(record, tfrecord.HEADER_SIZE, len(record) - len(tfrecord.FOOTER))
    tfrecord.verify(record, sealed=bool(fields) and fields[-1][0] == _SEAL)
    step, values = 0, []
    for key, start, end in fields:
        if key == _STEP:
            step = start
        elif key == _SUMMARY:
            values += read_fields(record, start, end)
    events = [_parse_value(record, start, end, step) for key, start, end in values if key == _VALUE]
    return [event for event in events if event is not None]


def scan(file: Window, on_damage: Callable[[DamagedData], None]) -> Iterator[tuple[Event, int, int]]:
    """Every undamaged tensor in a file, with its record's offset and size."""
    for offset, record in tfrecord.scan(file, on_damage):
        try:
            events = parse(record)
        except DamagedData as error:
            on_damage(error)
        else:
            yield from ((event, offset, len(record)) for event in events)


def _parse_value(record: bytes, first: int, last: int, step: int) -> Event | None:
    name, data, mode, mode_step = "", None, ModeKeys.GLOBAL, None
    for key, start, end in read_fields(record, first, last):
        if key == _NAME:
            name = record[start:end].decode(errors="replace")
        elif key == _TENSOR:
            data = _parse_tensor(record, start, end)
        elif key == _METADATA:
            mode, mode_step = _parse_metadata(_description(record, start, end))
    return None if data is None else Event(name, step, data, mode, step if mode_step is None else mode_step)


def _parse_tensor(record: bytes, first: int, last: int) -> NDArray[Any]:
    number, offset, size, strings = 0, 0, 0, []
    shape: tuple[int, ...] = ()
    for key, start, end in read_fields(record, first, last):
        if key == _DTYPE:
            number = start
        elif key == _SHAPE:
            shape = _parse_shape(_description(record, start, end))
        elif key == _CONTENT:
            offset, size = start, end - start
        elif key == _STRING:
            strings.append(record[start:end].decode(errors="replace"))
    if number in _STRING_DTYPES and not size:
        if 4 * len(strings) * max(map(len, strings), default=0) > MAX_TEXT_BYTES:
            raise DamagedData(f"more than {MAX_TEXT_BYTES} bytes of text")
        return np.array(strings, dtype=str)
    dtype = DTYPES.get(number)
    if dtype is None:
        raise DamagedData(f"unknown dtype {number}")
    if math.prod(shape) * dtype.itemsize != size:
        raise DamagedData("a shape that does not fit its values")
    try:
        # The copy is aligned and writable, and lets go of the record.
        return np.ndarray(shape, dtype, record, offset).copy()
    except ValueError:
        raise DamagedData("a shape with an impossible size") from None


def _description(record: bytes, start: int, end: int) -> bytes:
    if end - start > _MAX_DESCRIPTION_BYTES:
        raise DamagedData(f"a shape or metadata of more than {_MAX_DESCRIPTION_BYTES} bytes")
    return record[start:end]


@lru_cache(maxsize=1024)
def _parse_shape(message: bytes) -> tuple[int, ...]:
    dimensions = [
        {key: value for key, value, _ in read_fields(message, start, end)}
        for key, start, end in read_fields(message, 0, len(message))
        if key == _DIMENSION
    ]
    return checked_shape([dimension.get(_SIZE, 0) for dimension in dimensions])


@lru_cache(maxsize=1024)
def _parse_metadata(message: bytes) -> tuple[ModeKeys, int | None]:
    plugins = {}
    for key, first, last in read_fields(message, 0, len(message)):
        if key == _PLUGIN:
            plugin = {key: message[start:end] for key, start, end in read_fields(message, first, last)}
            plugins[plugin.get(_NAME)] = plugin.get(_PLUGIN_TEXT, b"")
    try:
        mode = ModeKeys(int(plugins.get(b"mode", ModeKeys.GLOBAL.value)))
        return mode, int(plugins[b"mode_step"]) if b"mode_step" in plugins else None
    except ValueError:
        raise DamagedData("an unknown mode or step") from None
