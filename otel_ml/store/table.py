"""The step table: every step's timing and scalars, in blocks.

A block's description names its phases and scalars. Its data is

    u32 rows | u32 points of each scalar | matrix of steps | matrix of the points' steps | f64 values

A matrix of integers is stored as `i64 least value of each column | u8 width of each column | rows`, where a
row holds the low `width` bytes of each value's distance from that least one.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_ml.collections import ModeKeys
from otel_ml.store import frames
from otel_ml.store.errors import DamagedData
from otel_ml.store.limits import load_json

FAILED, SKIPPED = 1, 2
ABSENT = -1

Ints = NDArray[np.int64]
Series = tuple[Ints, NDArray[np.float64]]

_FIXED_COLUMNS = 5


def _no_ints() -> Ints:
    return np.empty(0, np.int64)


@dataclass(eq=False)
class StepBlock:
    """Steps of one mode, a row each. Times are in nanoseconds, and `starts` count from the Unix epoch.

    `flags` has 1 for a step that failed, and 2 for one whose update was skipped. A phase is -1 where it was
    not measured. Each scalar has its own step numbers, which may be those of another block's rows.
    """

    mode: ModeKeys
    steps: Ints = field(default_factory=_no_ints)
    global_steps: Ints = field(default_factory=_no_ints)
    starts: Ints = field(default_factory=_no_ints)
    durations: Ints = field(default_factory=_no_ints)
    flags: NDArray[np.uint8] = field(default_factory=lambda: np.empty(0, np.uint8))
    phases: dict[str, Ints] = field(default_factory=dict)
    scalars: dict[str, Series] = field(default_factory=dict)


def encode(block: StepBlock) -> bytes:
    fixed = [block.steps, block.global_steps, block.starts, block.durations, block.flags]
    series = block.scalars.values()
    counts = [len(steps) for steps, _ in series]
    if counts != [len(values) for _, values in series]:
        raise ValueError("a scalar needs as many step numbers as values")
    return frames.encode(
        frames.STEPS,
        block.mode,
        _describe(tuple(block.phases), tuple(block.scalars)),
        struct.pack(f"<{1 + len(counts)}I", len(block.steps), *counts),
        _pack(np.array([*fixed, *block.phases.values()], np.int64)),
        _pack(_concatenate([steps for steps, _ in series], np.int64)[None]),
        _concatenate([values for _, values in series], "<f8").tobytes(),
    )


def decode(frame: frames.Frame) -> StepBlock:
    phases, scalars = names(frame)
    data = frame.data
    try:
        rows, *counts = struct.unpack_from(f"<{1 + len(scalars)}I", data)
        columns, at = _unpack(data, 4 + 4 * len(counts), _FIXED_COLUMNS + len(phases), rows)
        (point_steps,), at = _unpack(data, at, 1, sum(counts))
        values = np.frombuffer(data, "<f8", sum(counts), at)
    except (struct.error, ValueError):
        raise DamagedData("a block of steps does not fit its description") from None
    series, start = {}, 0
    for name, count in zip(scalars, counts, strict=True):
        series[name] = point_steps[start : start + count], values[start : start + count]
        start += count
    steps, global_steps, starts, durations, flags, *spent = columns
    by_phase = dict(zip(phases, spent, strict=True))
    known_flags = (flags & (FAILED | SKIPPED)).astype("u1")
    return StepBlock(frame.mode, steps, global_steps, starts, durations, known_flags, by_phase, series)


def names(frame: frames.Frame) -> tuple[Sequence[str], Sequence[str]]:
    """A block's phases and scalars."""
    return _parse_description(frame.description)


def join(mode: ModeKeys, blocks: Iterable[StepBlock]) -> StepBlock:
    """One block, sorted by step. What shares a step number stays in the order given."""
    whole = _stack(mode, [_stack(mode, batch) for batch in _batches(blocks)])
    order = np.argsort(whole.steps, kind="stable")
    columns = whole.steps, whole.global_steps, whole.starts, whole.durations
    steps, global_steps, starts, durations = (column[order] for column in columns)
    phases = {name: spent[order] for name, spent in whole.phases.items()}
    scalars = {name: sort_series(*series) for name, series in whole.scalars.items()}
    return StepBlock(mode, steps, global_steps, starts, durations, whole.flags[order], phases, scalars)


def sort_series(steps: Ints, values: NDArray[np.float64]) -> Series:
    order = np.argsort(steps, kind="stable")
    return steps[order], values[order]


def _batches(blocks: Iterable[StepBlock]) -> Iterator[list[StepBlock]]:
    """A block of one row takes 30 times its data in Python objects, so few are kept at a time."""
    batch = []
    for block in blocks:
        batch.append(block)
        if len(batch) == 1024:
            yield batch
            batch = []
    yield batch


def _stack(mode: ModeKeys, blocks: Sequence[StepBlock]) -> StepBlock:
    def spent(block: StepBlock, phase: str) -> Ints:
        return block.phases[phase] if phase in block.phases else np.full(len(block.steps), ABSENT)

    points: dict[str, list[Series]] = {}
    for block in blocks:
        for name, series in block.scalars.items():
            points.setdefault(name, []).append(series)
    phases = dict.fromkeys(phase for block in blocks for phase in block.phases)
    return StepBlock(
        mode,
        _concatenate([block.steps for block in blocks], np.int64),
        _concatenate([block.global_steps for block in blocks], np.int64),
        _concatenate([block.starts for block in blocks], np.int64),
        _concatenate([block.durations for block in blocks], np.int64),
        _concatenate([block.flags for block in blocks], np.uint8),
        {phase: _concatenate([spent(block, phase) for block in blocks], np.int64) for phase in phases},
        {
            name: (_concatenate([s for s, _ in parts], np.int64), _concatenate([v for _, v in parts], "f8"))
            for name, parts in points.items()
        },
    )


def _concatenate(arrays: Sequence[NDArray[Any]], dtype: Any) -> NDArray[Any]:
    return np.concatenate(arrays, dtype=dtype, casting="unsafe") if arrays else np.empty(0, dtype)


def _pack(columns: Ints) -> bytes:
    if not columns.size:
        return b""
    least = columns.min(axis=1)
    distances = np.ascontiguousarray(columns.T - least, "<i8").view("<u8")
    # No width is zero, so that a few bytes can never stand for many rows.
    widths = bytes([(most.bit_length() + 7) // 8 or 1 for most in distances.max(axis=0).tolist()])
    rows = distances.view(np.uint8).take(_kept_bytes(widths), axis=1)
    return b"".join((least.astype("<i8").tobytes(), widths, rows.tobytes()))


def _unpack(data: bytes, at: int, count: int, rows: int) -> tuple[Ints, int]:
    """A matrix's `count` columns, and where it ends."""
    if not rows:
        return np.empty((count, 0), np.int64), at
    least = np.frombuffer(data, "<i8", count, at)
    kept = _kept_bytes(data[at + 8 * count : at + 9 * count].ljust(count, b"\0"))
    stored = np.frombuffer(data, np.uint8, rows * len(kept), at + 9 * count)
    distances = np.zeros((rows, 8 * count), np.uint8)
    distances[:, kept] = stored.reshape(rows, -1)
    return (distances.view("<i8") + least).T, at + 9 * count + len(stored)


@lru_cache(maxsize=256)
def _kept_bytes(widths: bytes) -> NDArray[np.intp]:
    if not 1 <= min(widths) <= max(widths) <= 8:
        raise DamagedData("an impossible column width")
    return np.flatnonzero(np.arange(8) < np.frombuffer(widths, np.uint8)[:, None])


@lru_cache(maxsize=64)
def _describe(phases: tuple[str, ...], scalars: tuple[str, ...]) -> bytes:
    return frames.describe(phases=phases, scalars=scalars)


@lru_cache(maxsize=64)
def _parse_description(description: bytes) -> tuple[Sequence[str], Sequence[str]]:
    match load_json(description):
        case {"phases": list(phases), "scalars": list(scalars)} if all(
            isinstance(name, str) for name in phases + scalars
        ):
            return phases, scalars
    raise DamagedData("a block of steps does not name its phases and scalars")
