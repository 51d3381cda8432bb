"""Bucket counts in their written forms, without a compiler."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from otel_ml.store.protobuf import varint


def quoted(counts: Sequence[int], /) -> str:
    """As the items of a JSON array of strings."""
    return ('"%d",' * len(counts))[:-1] % tuple(counts)


def varints(counts: Sequence[int], /) -> bytes:
    """As the content of a packed protobuf field."""
    return b"".join(map(varint, map(int, counts)))


def narrowest(counts: Sequence[int], /) -> bytes:
    """Little-endian, in as few of 1, 2, 4 or 8 bytes each as hold them all."""
    most = max(counts, default=0)
    code = "B" if most < 2**8 else "H" if most < 2**16 else "I" if most < 2**32 else "Q"
    return struct.pack(f"<{len(counts)}{code}", *counts)
