"""A step that has nothing but times and scalars is kept as a few bytes, and needs no objects.

A row is 64-bit integers: the step's number, its global number, its start, its end, the index of its scalars'
names in `SCALAR_NAMES`, and its stamps. The scalars follow, as doubles.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from otel_ml.telemetry.step import Step

HEAD = 5
SCALAR_NAMES: list[tuple[str, ...]] = [()]
_PACKERS = [struct.Struct(f"{HEAD + length}q").pack for length in range(65)]


class Alike(NamedTuple):
    """Steps that have the same phases and scalars, and nothing else. Each sequence has an item for each."""

    starts: Sequence[int]
    ends: Sequence[int]
    phases: Sequence[tuple[int, Sequence[int], Sequence[int]]]  # Each one's code, starts and ends.
    scalars: Mapping[str, Sequence[float]]


def pack(step: Step) -> bytes:
    """Its times alone."""
    stamps = step.stamps
    try:
        return _PACKERS[len(stamps)](step.number, step.global_number, step.start, step.end, 0, *stamps)
    except (IndexError, struct.error):  # There are many, or a thread that outlived the step has added one.
        values = (step.number, step.global_number, step.start, step.end, 0, *stamps)
        return struct.pack(f"{len(values)}q", *values)


def pack_alike(steps: Alike, numbers: Iterable[int], global_numbers: Iterable[int]) -> list[bytes]:
    if (names := tuple(steps.scalars)) not in SCALAR_NAMES:
        SCALAR_NAMES.append(names)
    columns: list[Iterable[Any]] = [numbers, global_numbers, steps.starts, steps.ends]
    columns.append(repeat(SCALAR_NAMES.index(names)))
    for code, starts, ends in steps.phases:
        columns += (repeat(code), starts, repeat(~code), ends)
    packer = struct.Struct(f"{len(columns)}q{len(names)}d")
    return list(map(packer.pack, *columns, *steps.scalars.values()))


def unpack(row: bytes, mode: str) -> Step:
    step = Step(0)
    step.mode = mode
    step.number, step.global_number, step.start, step.end, kind, *step.stamps = memoryview(row).cast("q")
    if names := SCALAR_NAMES[kind]:
        del step.stamps[-len(names) :]
        values = memoryview(row).cast("d")[-len(names) :]
        step.scalars = step.saved = dict(zip(names, values, strict=True))
        step.has_values = True
    return step
