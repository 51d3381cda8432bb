"""A step's tensor summaries as frames.

The description lists the tensors' names and shapes, and what the shards among them are part of.
The data is `i64 mode step | i64 global step | i64 time`,
a ROW for each tensor, and then the bucket counts that the rows point into.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from otel_ml.collections import ModeKeys
from otel_ml.store import frames
from otel_ml.store.counts import narrowest
from otel_ml.store.errors import DamagedData
from otel_ml.store.index import Shape
from otel_ml.store.limits import checked_shape, load_json
from otel_ml.tensors.shards import Shard
from otel_ml.tensors.summary import MIN_SCALE, Buckets, Summary

STEP = struct.Struct("<3q")
# A Summary's fields up to its scale; magnitudes; bytes in a count; where the counts start; and for the
# positive and then the negative buckets, their offset and number.
ROW = struct.Struct("<q5d3qh?BIiIiI")

_NON_FINITE = slice(struct.calcsize("<q5dq"), struct.calcsize("<q5d3q"))
_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
_TENSORS_PER_FRAME = 1024
_MAX_SCALE = 20  # OpenTelemetry's.


class Roster(NamedTuple):
    """Which row of a frame each tensor has, and the tensors' shapes in that order."""

    rows: dict[str, int]
    shapes: list[Shape | None]
    shards: dict[str, Shard]


def encode(
    mode: ModeKeys,
    step: tuple[int, int, int],
    summaries: Mapping[str, Summary],
    shapes: Mapping[str, Shape],
    shards: Mapping[str, Shard] = MappingProxyType({}),
) -> bytes:
    """`step` is the mode's step, the global step and the time."""
    names, encoded = tuple(summaries), []
    for first in range(0, len(names), _TENSORS_PER_FRAME):
        batch = names[first : first + _TENSORS_PER_FRAME]
        description = _describe(
            batch, tuple(map(shapes.get, batch)), tuple(map(shards.get, batch)) if shards else ()
        )
        data = _encode_rows([summaries[name] for name in batch])
        encoded.append(frames.encode(frames.SUMMARIES, mode, description, STEP.pack(*step), *data))
    return b"".join(encoded)


def parse_roster(description: bytes) -> Roster:
    match document := load_json(description):
        case {"names": list(names), "shapes": list(shapes)} if all(isinstance(name, str) for name in names):
            names = list(map(sys.intern, names))  # Each rank has a roster of its own if it has shards.
            rows = {name: row for row, name in enumerate(names)}
            if len(rows) == len(names) == len(shapes):
                checked = [None if shape is None else checked_shape(shape) for shape in shapes]
                return Roster(rows, checked, _parse_shards(names, document.get("shards", [])))
    raise DamagedData("summaries without valid names and shapes")


def _parse_shards(names: list[str], described: object) -> dict[str, Shard]:
    if not isinstance(described, list):
        raise DamagedData("summaries without a valid list of shards")
    shards = {}
    for name, fields in zip(names, described, strict=False):
        match fields:
            case [whole, str() | None as piece, start, *_]:
                shards[name] = Shard(
                    checked_shape(whole), piece, None if start is None else checked_shape(start)
                )
            case None:
                pass
            case _:
                raise DamagedData("a shard that does not say what it is part of")
    return shards


def decode(read: Callable[[int, int], bytes], roster: Roster, name: str) -> Summary:
    """One summary. `read(start, length)` gives part of its frame's data."""
    try:
        row = ROW.unpack(read(STEP.size + ROW.size * roster.rows[name], ROW.size))
        scale, magnitudes, width, start, positive_offset, positives, negative_offset, negatives = row[9:]
        packed = read(STEP.size + ROW.size * len(roster.rows) + start, width * (positives + negatives))
        counts = _counts(positives + negatives, width).unpack(packed)
    except (struct.error, KeyError):
        raise DamagedData("a summary does not fit its frame") from None
    if not MIN_SCALE <= scale <= _MAX_SCALE:
        raise DamagedData("a summary with an impossible scale")
    buckets = Buckets(positive_offset, counts[:positives]), Buckets(negative_offset, counts[positives:])
    return Summary._make((*row[:10], *buckets, magnitudes))


def non_finite(read: Callable[[int, int], bytes], roster: Roster) -> list[str]:
    """The tensors that hold a NaN or an infinity, for the price of one read."""
    rows = read(STEP.size, ROW.size * len(roster.rows))
    if len(rows) != ROW.size * len(roster.rows):
        raise DamagedData("a summary does not fit its frame")
    counts = np.frombuffer(rows, np.uint8).reshape(-1, ROW.size)[:, _NON_FINITE].max(axis=1)
    return [name for name, row in roster.rows.items() if counts[row]] if counts.any() else []


def _encode_rows(summaries: list[Summary]) -> list[bytes]:
    rows, counts, start = [], [], 0
    for summary in summaries:
        (positive_offset, positive), (negative_offset, negative) = summary.positive, summary.negative
        packed = narrowest((*positive, *negative))
        width = len(packed) // (len(positive) + len(negative)) if packed else 1
        sides = positive_offset, len(positive), negative_offset, len(negative)
        rows.append(ROW.pack(*summary[:10], summary.magnitudes, width, start, *sides))
        counts.append(packed)
        start += len(packed)
    return rows + counts


@lru_cache(maxsize=2048)
def _counts(length: int, width: int) -> struct.Struct:
    return struct.Struct(f"<{length}{_CODES[width]}")


@lru_cache(maxsize=32)
def _describe(
    names: tuple[str, ...], shapes: tuple[Shape | None, ...], shards: tuple[Shard | None, ...]
) -> bytes:
    plain = [None if shape is None else [int(size) for size in shape] for shape in shapes]
    return frames.describe(names=names, shapes=plain, **({"shards": shards} if any(shards) else {}))
