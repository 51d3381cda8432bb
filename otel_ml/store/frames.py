"""The checksummed frames that our append-only binary files are made of.

    magic[4] | u8 kind | u8 mode | u16 zero | u32 length | u32 crc32(payload) | u32 crc32(these 16 bytes)

A payload is `u32 length | JSON description | data`. Readers skip the kinds and modes that they do not know,
and ignore the u16.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from otel_ml.collections import ModeKeys
from otel_ml.store.errors import DamagedData
from otel_ml.store.limits import MAX_FRAME_BYTES
from otel_ml.store.window import Window

STEPS, SUMMARIES, NOTES = 1, 2, 3

_MAGIC = b"\x89OML"
_HEADER = struct.Struct("<4sBBHII")
_HEADER_SIZE = _HEADER.size + 4
_MODES = {mode.value: mode for mode in ModeKeys}


class Frame(NamedTuple):
    kind: int
    mode: ModeKeys
    description: bytes
    data: bytes
    end: int  # The file offset just past the frame, and so past its data.


def describe(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def encode(kind: int, mode: ModeKeys, description: bytes, *data: bytes) -> bytes:
    payload = b"".join((len(description).to_bytes(4, "little"), description, *data))
    if len(payload) > MAX_FRAME_BYTES:
        raise OSError(f"{len(payload)} bytes are too many for one frame: the limit is {MAX_FRAME_BYTES}")
    header = _HEADER.pack(_MAGIC, kind, mode.value, 0, len(payload), zlib.crc32(payload))
    return b"".join((header, zlib.crc32(header).to_bytes(4, "little"), payload))


class Scanner:
    """Reads a growing file, from where it last stopped."""

    def __init__(self) -> None:
        self.offset = 0
        self._wasted = 0

    def read(self, file: Window, on_damage: Callable[[DamagedData], None]) -> Iterator[Frame]:
        """The whole frames that follow. `offset` is left before an unfinished last one."""
        while self.offset + _HEADER_SIZE <= file.size:
            try:
                found = self._read_payload(file)
            except DamagedData as error:
                on_damage(error)
                # Frames within frames could otherwise make us read the file over and over.
                self.offset = (
                    file.size if self._wasted > 2 * file.size else file.find(_MAGIC, self.offset + 1)
                )
                continue
            if found is None:
                return
            kind, mode, payload = found
            self.offset += _HEADER_SIZE + len(payload)
            if mode in _MODES:
                split = 4 + int.from_bytes(payload[:4], "little")
                yield Frame(kind, _MODES[mode], payload[4:split], payload[split:], self.offset)

    def _read_payload(self, file: Window) -> tuple[int, int, bytes] | None:
        """With its kind and mode. None if it is not all there yet."""
        header = file.read(self.offset, _HEADER_SIZE)
        if not header.startswith(_MAGIC) or zlib.crc32(header[:-4]).to_bytes(4, "little") != header[16:]:
            raise DamagedData("a frame's header is corrupt")
        _, kind, mode, _, length, crc = _HEADER.unpack_from(header)
        if length > MAX_FRAME_BYTES:
            raise DamagedData(f"a frame of more than {MAX_FRAME_BYTES} bytes")
        if self.offset + _HEADER_SIZE + length > file.size:
            return None
        payload = file.read(self.offset + _HEADER_SIZE, length)
        if zlib.crc32(payload) != crc:
            self._wasted += length
            raise DamagedData("a frame's checksum is wrong")
        return kind, mode, payload
