"""A batch of steps becomes the columns of the step table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, repeat

import numpy as np
import numpy.typing as npt

from otel_ml.collections import as_mode
from otel_ml.store.table import ABSENT, FAILED, SKIPPED, Series, StepBlock
from otel_ml.telemetry.rows import HEAD, SCALAR_NAMES
from otel_ml.telemetry.stamps import OTHER, PAUSE, PHASE_NAMES, intervals, totals
from otel_ml.telemetry.step import Step

Column = npt.NDArray[np.int64]
_MAX_PATTERNS, _WORTH_A_MATRIX = 8, 8


def tabulate(mode: str, rows: Sequence[bytes], notable: Sequence[Step], epoch: int) -> StepBlock:
    """`notable` are afterthoughts, and steps with more than a row. `epoch` makes a stamp Unix time."""
    flat = np.frombuffer(b"".join(rows), np.int64)
    lengths = np.fromiter(map(len, rows), np.int64, len(rows)) // 8
    offsets = np.cumsum(lengths) - lengths
    numbers, global_numbers, starts, ends, kinds = (flat[offsets + index] for index in range(HEAD))
    by_code = _phase_columns(flat, offsets, lengths)
    durations = ends - starts - np.maximum(by_code.pop(PAUSE, 0), 0)

    phases: dict[str, Column] = {}
    other = durations.copy()
    for code, column in by_code.items():
        name = PHASE_NAMES[code]
        if name != OTHER:
            other -= np.maximum(column, 0)
            phases[name] = _sum_present(phases[name], column) if name in phases else column
    phases[OTHER] = np.maximum(other, 0)

    flags = np.zeros(len(rows), np.uint8)
    if flagged := {
        s.number: FAILED * bool(s.error) | SKIPPED * s.skipped for s in notable if s.error or s.skipped
    }:
        flags[:] = [flagged.get(number, 0) for number in numbers.tolist()]
    return StepBlock(
        mode=as_mode(mode),
        steps=numbers,
        global_steps=global_numbers,
        starts=starts + epoch,
        durations=durations,
        flags=flags,
        phases=phases,
        scalars=_merged(_of_rows(flat, offsets + lengths, numbers, kinds), _of_steps(notable)),
    )


def _column(values: list[int]) -> Column:
    return np.fromiter(values, np.int64, len(values))  # Faster than np.array on Python integers.


def _sum_present(one: Column, other: Column) -> Column:
    return np.where((one >= 0) & (other >= 0), one + other, np.maximum(one, other))


def _phase_columns(flat: Column, offsets: Column, lengths: Column) -> dict[int, Column]:
    """Each phase's time in each row. Most steps repeat a pattern, and those are done all at once."""
    columns: defaultdict[int, Column] = defaultdict(lambda: np.full(len(offsets), ABSENT, np.int64))

    def values(row: int) -> list[int]:
        """Up to its scalars."""
        whole: list[int] = flat[offsets[row] : offsets[row] + lengths[row]].tolist()
        return whole[: len(whole) - len(SCALAR_NAMES[whole[HEAD - 1]])]

    left = lengths > HEAD
    for attempt in range(_MAX_PATTERNS):
        candidates = np.flatnonzero(left)
        if len(candidates) < _WORTH_A_MATRIX:
            break
        sample = candidates[len(candidates) * (attempt + 1) // (_MAX_PATTERNS + 1)]
        alike = left & (lengths == lengths[sample])
        matrix = (flat if alike.all() else flat[np.repeat(alike, lengths)]).reshape(-1, lengths[sample])
        fits, lasted = _follow(matrix.T, values(sample))
        rows = np.flatnonzero(alike)[fits]
        left[rows] = False
        for code, column in lasted.items():
            columns[code][rows] = column[fits]
    for row in np.flatnonzero(left).tolist():
        _, _, start, end, _, *stamps = values(row)
        for code, total in totals(intervals(stamps, start, end)).items():
            columns[code][row] = total
    return dict(columns)


def _follow(fields: Column, pattern: list[int]) -> tuple[npt.NDArray[np.bool_], dict[int, Column]]:
    """Which rows have the pattern's stamps, with their times in its order; and how long each phase took."""
    fits = fields[HEAD - 1] == pattern[HEAD - 1]
    for index in range(HEAD, len(pattern), 2):
        fits &= fields[index] == pattern[index]
    timed = [2, 3, *range(HEAD + 1, len(pattern), 2)]
    moments: dict[int, Column] = {}
    for index in sorted(timed, key=pattern.__getitem__):
        if pattern[index] in moments:
            fits &= fields[index] == moments[pattern[index]]
        else:
            moments[pattern[index]] = fields[index]
    gaps = [later - earlier for earlier, later in pairwise(moments.values())]
    for gap in gaps:
        fits &= gap > 0
    # With powers of two for times, the bits of a phase's total say which gaps it is made of.
    powers, model = {time: 1 << place for place, time in enumerate(moments)}, pattern[:]
    for index in timed:
        model[index] = powers[pattern[index]]
    nothing = np.zeros(len(fits), np.int64)
    return fits, {
        code: sum((gap for place, gap in enumerate(gaps) if bits >> place & 1), nothing)
        for code, bits in totals(intervals(model[HEAD:], model[2], model[3])).items()
    }


def _of_rows(flat: Column, ends: Column, numbers: Column, kinds: Column) -> Iterator[tuple[str, Series]]:
    for kind in np.flatnonzero(np.bincount(kinds)).tolist():
        if names := SCALAR_NAMES[kind]:
            own = kinds == kind
            values = flat.view(np.float64)[np.arange(-len(names), 0)[:, None] + ends[own]]
            yield from zip(names, zip(repeat(numbers[own]), values), strict=True)


def _merged(of_rows: Iterable[tuple[str, Series]], found: dict[str, Series]) -> dict[str, Series]:
    """In the order of their steps. What was saved after a step comes after the step's own."""
    for name, series in of_rows:
        if name in found:
            numbers = np.concatenate((series[0], found[name][0]))
            values = np.concatenate((series[1], found[name][1]))
            order = numbers.argsort(kind="stable")
            series = numbers[order], values[order]
        found[name] = series
    return found


def _of_steps(steps: Sequence[Step]) -> dict[str, Series]:
    gathered: dict[str, tuple[list[int], list[float]]] = {}
    for step in steps:
        for name, value in step.scalars.items():
            if name not in gathered:
                gathered[name] = [], []
            numbers, values = gathered[name]
            numbers.append(step.number)
            values.append(value)
    return {
        name: (_column(numbers), np.array(values, np.float64)) for name, (numbers, values) in gathered.items()
    }
