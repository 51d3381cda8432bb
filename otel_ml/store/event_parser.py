"""Take a record of an event file apart."""

from __future__ import annotations

import itertools
import math
import re
import struct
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
from otel_ml.store.protobuf import BYTES, FIXED32, FIXED64, VARINT, read_fields, read_varint
from otel_ml.store.window import Window

# Each is `field number << 3 | wire type`.
_STEP, _SUMMARY, _SEAL = 2 << 3 | VARINT, 5 << 3 | BYTES, 1000 << 3 | FIXED32
_TIME = 1 << 3 | FIXED64
_VALUE = _NAME = _PLUGIN = 1 << 3 | BYTES
_TENSOR, _METADATA = 8 << 3 | BYTES, 9 << 3 | BYTES
_DTYPE = _SIZE = 1 << 3 | VARINT
_SHAPE = _DIMENSION = _PLUGIN_TEXT = 2 << 3 | BYTES
_CONTENT, _STRING = 4 << 3 | BYTES, 8 << 3 | BYTES

# The time, the step unless it is 0, and the Summary's size.
_USUAL_START = re.compile(
    rb"\x09.{8}(?:\x10(%b))?\x2a(%b)" % ((rb"[\x80-\xff]{0,9}[\0-\x7f]",) * 2), re.DOTALL
)
_SEAL_BYTES = 6
_STRING_DTYPES = (0, 7)
_MAX_DESCRIPTION_BYTES = 1 << 16  # Of a shape, whose labels repeat the tensor's name, or of metadata.
_MAX_HEAD_BYTES = 2048
_MAX_FORMS_KEPT = 1 << 14


class Event(NamedTuple):
    name: str
    step: int
    data: NDArray[Any]
    mode: ModeKeys
    mode_step: int


class _Form(NamedTuple):
    """A tensor within a Summary message, from whose start the offsets count."""

    name: str
    dtype: np.dtype[Any] | None  # None for text.
    shape: tuple[int, ...]
    content: tuple[int, int]  # Of text, the whole Tensor message.
    metadata: tuple[int, int]
    head: int  # How many bytes decide all of the above, or 0 if some follow the content.


def parse_data(record: bytes, name: str) -> NDArray[Any]:
    """The values in a framed record, which an index says is that of `name`."""
    _, origin, forms = _locate(record)
    for form in forms:
        if form.name in (name, "") or form.name == name.encode(errors="backslashreplace").decode():
            return _load(record, origin, form)
    raise DamagedData(f"{name!r} is not where its index says")


def parse(record: bytes) -> list[Event]:
    """The tensors of a framed record: one, or none if it holds something else."""
    step, origin, forms = _locate(record)
    events = []
    for form in forms:
        start, end = form.metadata
        mode, mode_step = _parse_metadata(_description(record, origin + start, origin + end))
        data = _load(record, origin, form)
        events.append(Event(form.name, step, data, mode, step if mode_step is None else mode_step))
    return events


def parse_time(record: bytes) -> int:
    """When a framed record was written, in Unix nanoseconds. Writers put that first."""
    _locate(record)
    key, seconds = struct.unpack_from("<Bd", record.ljust(tfrecord.HEADER_SIZE + 9), tfrecord.HEADER_SIZE)
    if key != _TIME or not 0 < seconds < 2**32:
        raise DamagedData("a record has no time")
    return int(seconds * 1e9)


def scan(file: Window, on_damage: Callable[[DamagedData], None]) -> Iterator[tuple[Event, int, int]]:
    """Every undamaged tensor in a file, with its record's offset and size."""
    for offset, record in tfrecord.scan(file, on_damage):
        try:
            events = parse(record)
        except DamagedData as error:
            on_damage(error)
            continue
        for event in events:
            yield event, offset, len(record)


def _locate(record: bytes) -> tuple[int, int, list[_Form]]:
    """Verify a record, and return its step, the offset of its Summary, and the tensors in that."""
    last = len(record) - len(tfrecord.FOOTER)
    if last < tfrecord.HEADER_SIZE or not record.startswith(tfrecord.header(last - tfrecord.HEADER_SIZE)):
        raise DamagedData("a record is cut off, or its header corrupt")
    step, start, end, sealed = _match_usual_event(record, last) or _parse_any_event(record, last)
    tfrecord.verify(record, sealed)
    return step, start, _forms(record, start, end)


def _match_usual_event(record: bytes, last: int) -> tuple[int, int, int, bool] | None:
    """What `_parse_any_event` returns, three times as fast, for fields in the order that writers use."""
    match = _USUAL_START.match(record, tfrecord.HEADER_SIZE)
    if match is None:
        return None
    step, size = match.groups(b"\0")
    start = match.end()
    end = start + _varint(size)
    sealed = end + _SEAL_BYTES == last and record.startswith(tfrecord.SEAL_TAG, end)
    return (_varint(step), start, end, sealed) if sealed or end == last else None


def _parse_any_event(record: bytes, last: int) -> tuple[int, int, int, bool]:
    """The step, where the Summary starts and ends, and whether there is a seal."""
    event = {key: (start, end) for key, start, end in read_fields(record, tfrecord.HEADER_SIZE, last)}
    return event.get(_STEP, (0, 0))[0], *event.get(_SUMMARY, (0, 0)), _SEAL in event


@lru_cache(maxsize=1 << 14)
def _varint(encoded: bytes) -> int:
    return read_varint(encoded, 0)[0]


# A tensor's records begin alike from step to step, so each beginning is parsed once. This holds them by the
# Summary's size and then the beginning's.
_known: dict[int, dict[int, dict[bytes, list[_Form]]]] = {}
_learned = itertools.count(1)


def _forms(record: bytes, start: int, end: int) -> list[_Form]:
    for head, by_beginning in tuple(_known.get(end - start, {}).items()):
        if forms := by_beginning.get(record[start : start + head]):
            return forms
    values = [(first, last) for key, first, last in read_fields(record, start, end) if key == _VALUE]
    forms = [form for first, last in values if (form := _parse_value(record, start, first, last))]
    if len(values) == len(forms) == 1 and 0 < forms[0].head <= _MAX_HEAD_BYTES:
        if next(_learned) % _MAX_FORMS_KEPT == 0:
            _known.clear()
        head = forms[0].head
        _known.setdefault(end - start, {}).setdefault(head, {})[record[start : start + head]] = forms
    return forms


def _parse_value(record: bytes, origin: int, first: int, last: int) -> _Form | None:
    value = {key: (start, end) for key, start, end in read_fields(record, first, last)}
    if _TENSOR not in value:
        return None
    tensor = {key: (start, end) for key, start, end in read_fields(record, *value[_TENSOR])}
    name, metadata = value.get(_NAME, (origin, origin)), value.get(_METADATA, (origin, origin))
    number, _ = tensor.get(_DTYPE, (0, 0))
    shape = _parse_shape(_description(record, *tensor.get(_SHAPE, (0, 0))))
    is_text = number in _STRING_DTYPES and _CONTENT not in tensor
    start, end = value[_TENSOR] if is_text else tensor.get(_CONTENT, (origin, origin))
    if not is_text and number not in DTYPES:
        raise DamagedData(f"unknown dtype {number}")
    if not is_text and math.prod(shape) * DTYPES[number].itemsize != end - start:
        raise DamagedData("a shape that does not fit its values")
    return _Form(
        record[slice(*name)].decode(errors="replace"),
        None if is_text else DTYPES[number],
        shape,
        (start - origin, end - origin),
        (metadata[0] - origin, metadata[1] - origin),
        start - origin if not is_text and origin < name[1] < start and end == value[_TENSOR][1] else 0,
    )


def _load(record: bytes, origin: int, form: _Form) -> NDArray[Any]:
    start, end = form.content
    if form.dtype is None:
        return _load_text(record, origin + start, origin + end)
    try:
        # The copy is aligned and writable, and lets go of the record.
        return np.ndarray(form.shape, form.dtype, record, origin + start).copy()
    except ValueError:
        raise DamagedData("a shape with an impossible size") from None


def _load_text(record: bytes, first: int, last: int) -> NDArray[Any]:
    fields = read_fields(record, first, last)
    strings = [record[start:end].decode(errors="replace") for key, start, end in fields if key == _STRING]
    if 4 * len(strings) * max(map(len, strings), default=0) > MAX_TEXT_BYTES:
        raise DamagedData(f"more than {MAX_TEXT_BYTES} bytes of text")
    return np.array(strings, dtype=str)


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
