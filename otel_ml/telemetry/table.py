"""A batch of steps becomes the columns of the step table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from otel_ml.collections import as_mode
from otel_ml.store.table import FAILED, SKIPPED, StepBlock
from otel_ml.telemetry.stamps import OTHER, PAUSE, PHASE_NAMES, intervals, totals
from otel_ml.telemetry.step import Step

Column = npt.NDArray[np.int64]
_ABSENT = -1


def tabulate(mode: str, steps: Sequence[Step], afterthoughts: Sequence[Step], epoch: int) -> StepBlock:
    """`epoch` is what turns a stamp into Unix time."""
    starts = _column([step.start for step in steps])
    ends = _column([step.end for step in steps])
    by_code = _phase_columns(steps, starts, ends)
    durations = ends - starts - np.maximum(by_code.pop(PAUSE, 0), 0)

    phases: dict[str, Column] = {}
    other = durations.copy()
    for code, column in by_code.items():
        name = PHASE_NAMES[code]
        if name != OTHER:
            other -= np.maximum(column, 0)
            phases[name] = _sum_present(phases[name], column) if name in phases else column
    phases[OTHER] = np.maximum(other, 0)

    flags = np.zeros(len(steps), np.uint8)
    for row in [row for row, step in enumerate(steps) if step.error or step.skipped]:
        flags[row] = FAILED * bool(steps[row].error) | SKIPPED * steps[row].skipped
    return StepBlock(
        mode=as_mode(mode),
        steps=_column([step.number for step in steps]),
        global_steps=_column([step.global_number for step in steps]),
        starts=starts + epoch,
        durations=durations,
        flags=flags,
        phases=phases,
        scalars=_scalar_columns([*steps, *afterthoughts]),
    )


def _column(values: list[int]) -> Column:
    return np.fromiter(values, np.int64, len(values))  # Faster than np.array on Python integers.


def _sum_present(one: Column, other: Column) -> Column:
    return np.where((one >= 0) & (other >= 0), one + other, np.maximum(one, other))


def _phase_columns(steps: Sequence[Step], starts: Column, ends: Column) -> dict[int, Column]:
    """Each phase's time in each step. Steps whose phases simply follow one another are done all at once."""
    flat: list[int] = []
    lengths = []
    for step in steps:
        flat += step.stamps
        if len(flat) % 4:
            flat += (
                PAUSE,
                0,
            )  # A phase never closed. This keeps the rows aligned, and fails the check below.
        lengths.append(len(flat))
    rows = np.repeat(np.arange(len(steps)), np.diff(_column([0, *lengths])) // 4)
    codes, opens, closing_codes, closes = _column(flat).reshape(-1, 4).T

    earliest = starts[rows]
    follows = np.flatnonzero(rows[1:] == rows[:-1])
    earliest[follows + 1] = closes[follows]
    tangled = np.zeros(len(steps), bool)
    tangled[rows[(codes != ~closing_codes) | (codes < 0) | (opens < earliest) | (closes > ends[rows])]] = True

    columns = {}
    plain = ~tangled[rows]
    lasted = closes - opens
    for code in np.flatnonzero(np.bincount(codes[plain])).tolist():
        chosen = plain & (codes == code)
        where = rows[chosen]
        columns[code] = np.full(len(steps), _ABSENT, np.int64)
        columns[code][where] = np.bincount(where, lasted[chosen])[where]
    for row in np.flatnonzero(tangled).tolist():
        step = steps[row]
        for code, total in totals(intervals(step.stamps, step.start, step.end)).items():
            if code not in columns:
                columns[code] = np.full(len(steps), _ABSENT, np.int64)
            columns[code][row] = total
    return columns


def _scalar_columns(steps: Sequence[Step]) -> dict[str, tuple[Column, npt.NDArray[np.float64]]]:
    gathered: dict[str, tuple[list[int], list[float]]] = {}
    for step in [step for step in steps if step.scalars]:
        for name, value in step.scalars.items():
            if name not in gathered:
                gathered[name] = [], []
            numbers, values = gathered[name]
            numbers.append(step.number)
            values.append(value)
    return {
        name: (_column(numbers), np.array(values, np.float64)) for name, (numbers, values) in gathered.items()
    }
