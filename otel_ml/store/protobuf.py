"""As much of protobuf's wire format as event files and OTLP metrics need."""

from __future__ import annotations

import struct

from otel_ml.store.errors import DamagedData
from otel_ml.store.limits import MAX_MESSAGE_FIELDS

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5


_ONE_BYTE = tuple(bytes([value]) for value in range(128))


def varint(value: int) -> bytes:
    if 0 <= value < 128:
        return _ONE_BYTE[value]
    value &= 2**64 - 1
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def tag(number: int, wire_type: int) -> bytes:
    return varint(number << 3 | wire_type)


def int_field(number: int, value: int) -> bytes:
    return tag(number, VARINT) + varint(value)


def double_field(number: int, value: float) -> bytes:
    return tag(number, FIXED64) + struct.pack("<d", value)


def float_field(number: int, value: float) -> bytes:
    return tag(number, FIXED32) + struct.pack("<f", value)


def bytes_field(number: int, content: bytes, more: int = 0) -> bytes:
    """A string, message or packed list. `more` bytes of it are left for the caller to put after this."""
    return tag(number, BYTES) + varint(len(content) + more) + content


def read_fields(data: bytes, start: int, end: int) -> list[tuple[int, int, int]]:
    """The fields of the message in `data[start:end]`, without copying them.

    Each is `(number << 3 | wire type, start, end)` of its content; a varint has its value for a start.
    """
    found = []
    at = start
    try:
        for _ in range(MAX_MESSAGE_FIELDS + 1):
            if at >= end:
                break
            key, at = (data[at], at + 1) if data[at] < 128 else read_varint(data, at)
            wire_type = key & 7
            if wire_type in (BYTES, VARINT) and key > 7:
                value, at = (data[at], at + 1) if data[at] < 128 else read_varint(data, at)
                if wire_type == BYTES:
                    value, at = at, at + value
            elif wire_type in (FIXED32, FIXED64) and key > 7:
                value, at = at, at + (4 if wire_type == FIXED32 else 8)
            else:
                raise DamagedData("a field of no known type")
            found.append((key, value, at))
        else:
            raise DamagedData(f"a message of more than {MAX_MESSAGE_FIELDS} fields")
    except IndexError:
        at = end + 1
    if at > end:
        raise DamagedData("a field longer than its message")
    return found


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at that offset, and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise DamagedData("a number of more than 64 bits")
