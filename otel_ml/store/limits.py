"""The largest sizes that a reader accepts, each checked before anything that large is allocated."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from otel_ml.store.errors import DamagedData

MAX_RECORD_BYTES = 2**31 - 1  # Protobuf's own limit, so no other reader could open more.
MAX_FRAME_BYTES = 64 << 20
MAX_JSON_BYTES = 64 << 20
MAX_JSON_DEPTH = 64
MAX_DIMENSIONS = 64
MAX_TEXT_BYTES = 256 << 20  # NumPy pads every string of an array to the longest.
MAX_MESSAGE_FIELDS = 1 << 20
MAX_STEP = 10**12 - 1  # File names have twelve digits for it.


def load_json(data: bytes) -> dict[str, Any]:
    """Parse a JSON object that nobody vouches for."""
    if len(data) > MAX_JSON_BYTES:
        raise DamagedData(f"JSON of more than {MAX_JSON_BYTES} bytes")
    if nests_too_deep(data):
        raise DamagedData(f"JSON nested deeper than {MAX_JSON_DEPTH}")
    try:
        document = json.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise DamagedData(f"invalid JSON: {error}") from None
    if not isinstance(document, dict):
        raise DamagedData("JSON that is not an object")
    return document


def nests_too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    brackets = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    return bool(_DEPTH_CHANGE[brackets].cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH)


def checked_shape(sizes: object) -> tuple[int, ...]:
    if not isinstance(sizes, (list, tuple)) or len(sizes) > MAX_DIMENSIONS:
        raise DamagedData(f"a shape that is not a list of at most {MAX_DIMENSIONS} sizes")
    if not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
        raise DamagedData("a shape with an impossible size")
    return tuple(sizes)


_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
