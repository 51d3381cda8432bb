"""Four tables for spreadsheets and data frames. Times are in seconds."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from otel_ml._faults import printable
from otel_ml.cli.contents import Contents
from otel_ml.cli.exporting.target import Target
from otel_ml.collections import ModeKeys
from otel_ml.store.table import FAILED, SKIPPED

Row = Sequence[object]

_WHERE = ("worker", "mode", "step")
_STATISTICS = ("count", "min", "max", "mean", "std", "l2", "zero_count", "nan_count", "inf_count")


def write(contents: Contents, target: Target) -> None:
    tables = {"steps": _steps, "scalars": _scalars, "summaries": _summaries, "reductions": _reductions}
    for name, rows in tables.items():
        with target.file(f"{name}.csv") as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
            # Quoted, or a spreadsheet that splits at semicolons could find a formula inside a name.
            csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows(contents))


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, even in quotes."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _each(contents: Contents) -> Iterable[tuple[str, ModeKeys]]:
    return product(contents.workers, contents.modes)


def _where(worker: str, mode: ModeKeys) -> tuple[str, str]:
    return _inert(worker), mode.name.lower()


def _steps(contents: Contents) -> Iterator[Row]:
    phases = list(
        {name: 0 for worker, mode in _each(contents) for name in contents.table(mode, worker).phases}
    )
    columns = ("global_step", "start", "duration", "failed", "skipped")
    yield [*_WHERE, *columns, *(_inert(f"phase.{name}") for name in phases)]
    for worker, mode in _each(contents):
        table, where = contents.table(mode, worker), _where(worker, mode)
        spent = [table.phases[name].tolist() if name in table.phases else None for name in phases]
        fixed = (table.steps, table.global_steps, table.starts / 1e9, table.durations / 1e9, table.flags)
        for row, (*cells, flags) in enumerate(zip(*(column.tolist() for column in fixed), strict=True)):
            times = [times[row] / 1e9 if times and times[row] >= 0 else None for times in spent]
            yield [*where, *cells, int(flags & FAILED > 0), int(flags & SKIPPED > 0), *times]


def _scalars(contents: Contents) -> Iterator[Row]:
    yield [*_WHERE, "name", "value"]
    for worker, mode in _each(contents):
        for name, (steps, values) in contents.scalars(mode, worker):
            where, label = _where(worker, mode), _inert(name)
            yield from (
                [*where, step, label, v] for step, v in zip(steps.tolist(), values.tolist(), strict=True)
            )


def _tensor_steps(contents: Contents) -> Iterator[tuple[Row, tuple[str, int, ModeKeys, str]]]:
    """The cells that open each row, and the arguments that ask for the rest."""
    for worker, mode in _each(contents):
        for collection, names in contents.tensors.items():
            for name in names:
                for step in contents.tensor_steps(name, mode):
                    yield (
                        [*_where(worker, mode), step, _inert(collection), _inert(name)],
                        (name, step, mode, worker),
                    )


def _summaries(contents: Contents) -> Iterator[Row]:
    yield [*_WHERE, "collection", "name", *_STATISTICS]
    for cells, place in _tensor_steps(contents):
        if summary := contents.summary(*place):
            yield [*cells, *(getattr(summary, statistic) for statistic in _STATISTICS)]


def _reductions(contents: Contents) -> Iterator[Row]:
    yield [*_WHERE, "collection", "name", "reduction", "value"]
    for cells, place in _tensor_steps(contents):
        yield from ([*cells, _inert(op), value] for op, value in contents.reductions(*place).items())
