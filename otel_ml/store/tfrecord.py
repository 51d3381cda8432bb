"""The framing of event files: `u64 length | u32 length's checksum | payload | u32 footer`.

smdebug demands a constant footer, and everyone else the payload's checksum. Our payloads end in an unknown
protobuf field, the seal, whose value makes the two equal.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import numpy as np

from otel_ml.store.checksum import Buffer, crc32c
from otel_ml.store.errors import DamagedData
from otel_ml.store.limits import MAX_RECORD_BYTES
from otel_ml.store.window import Window

HEADER_SIZE = 12
FOOTER = b"\xb3\xc0\x2d\x06"
SEAL_TAG = b"\xc5\x3e"
SEAL_KEY = 0xF204669E
_CHEAP_TO_COPY = 1 << 16
_pack_trailer = struct.Struct("<I4s").pack


def frame(payload: bytes) -> bytes:
    """A standard TFRecord, as TensorBoard reads it."""
    return header(len(payload)) + payload + _masked(crc32c(payload))


@lru_cache(maxsize=4096)
def header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _masked(crc32c(packed))


def trailer(crc: int) -> bytes:
    """The end of a record whose payload so far ends in SEAL_TAG, and has this checksum."""
    return _pack_trailer(crc ^ SEAL_KEY, FOOTER)


def trailers(crcs: Iterable[int]) -> list[bytes]:
    return [_pack_trailer(crc ^ SEAL_KEY, FOOTER) for crc in crcs]


def record_size(start: bytes) -> int:
    """The size of the whole record that begins with these bytes."""
    length = int.from_bytes(start[:8], "little")
    if start[:HEADER_SIZE] != header(length):
        raise DamagedData("a record's header is cut off or corrupt")
    if length > MAX_RECORD_BYTES:
        raise DamagedData(f"a record of more than {MAX_RECORD_BYTES} bytes")
    return HEADER_SIZE + length + len(FOOTER)


def verify(record: bytes, sealed: bool) -> None:
    """Check the payload's checksum. smdebug's own records, which have no seal, carry none."""
    footer = record[-4:]
    if footer == FOOTER and not sealed:
        return
    whole: Buffer = record if len(record) < _CHEAP_TO_COPY else np.frombuffer(record, np.uint8)
    if _masked(crc32c(whole[HEADER_SIZE:-4])) != footer:
        raise DamagedData("a record's checksum is wrong")


def scan(file: Window, on_damage: Callable[[DamagedData], None]) -> Iterator[tuple[int, bytes]]:
    """Each whole record with its offset. After a damaged header, the next record is found by its footer."""
    offset = 0
    while offset < file.size:
        try:
            size = record_size(file.read(offset, HEADER_SIZE))
            if offset + size > file.size:
                raise DamagedData("a record is cut off")
        except DamagedData as error:
            on_damage(error)
            offset = file.find(FOOTER, offset + 1) + len(FOOTER)
        else:
            yield offset, file.read(offset, size)
            offset += size


def _masked(crc: int) -> bytes:
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
