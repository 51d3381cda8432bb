"""Scalars and histograms as TensorBoard's event files: one of its "runs" for each mode of each worker."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, product

import numpy as np

from otel_ml.cli.bins import Floats, bins
from otel_ml.cli.contents import Contents
from otel_ml.cli.exporting.target import Target
from otel_ml.collections import ModeKeys
from otel_ml.store import tfrecord
from otel_ml.store.errors import RunError
from otel_ml.store.protobuf import bytes_field, double_field, float_field, int_field
from otel_ml.store.table import Ints, StepBlock
from otel_ml.tensors import Summary

# Always the same name, so that exporting again replaces the file and nothing is drawn twice.
_FILE_NAME = "events.out.tfevents.0.otel-ml"
_VERSION_EVENT = bytes_field(3, b"brain.Event:2")

_Values = Iterator[tuple[int, bytes]]  # Each a step, and a Summary.Value message.


def write(contents: Contents, target: Target) -> None:
    if not contents.modes:
        raise RunError(f"{contents.run.path} has nothing recorded to export")
    for worker, mode in product(contents.workers, contents.modes):
        table = contents.table(mode, worker)
        values = chain(_scalars(contents, table, worker), _tensors(contents, mode, worker))
        if (first := next(values, None)) is None:
            continue
        ends = dict(zip(table.steps.tolist(), ((table.starts + table.durations) / 1e9).tolist(), strict=True))
        folders = [re.sub(r"[^\w-]", "_", worker)] if len(contents.workers) > 1 else []
        with target.file(*folders, mode.name.lower(), _FILE_NAME) as file:
            file.write(tfrecord.frame(_VERSION_EVENT))
            time = next(iter(ends.values()), 0.0)
            for step, value in chain([first], values):
                time = ends.get(step, time)
                event = double_field(1, time) + int_field(2, step) + bytes_field(5, bytes_field(1, value))
                file.write(tfrecord.frame(event))


def _scalars(contents: Contents, table: StepBlock, worker: str) -> _Values:
    for name, series in contents.scalars(table.mode, worker):
        yield from _series(name, *series)
    for name, spent in (("step", table.durations), *((f"phase/{n}", t) for n, t in table.phases.items())):
        yield from _series(f"seconds/{name}", table.steps[spent >= 0], spent[spent >= 0] / 1e9)


def _tensors(contents: Contents, mode: ModeKeys, worker: str) -> _Values:
    for collection, names in contents.tensors.items():
        for name in names:
            for step in contents.tensor_steps(name, mode):
                summary = contents.summary(name, step, mode, worker)
                if summary and summary.count:
                    yield step, _tag(f"{collection}/{name}") + bytes_field(5, _histogram(summary))
                for op, value in contents.reductions(name, step, mode, worker).items():
                    yield from _series(f"{collection}/{name}/{op}", np.array([step]), np.array([value]))


def _tag(name: str) -> bytes:
    return bytes_field(1, name.encode(errors="backslashreplace"))


def _series(name: str, steps: Ints, values: Floats) -> _Values:
    tag = _tag(name)
    with np.errstate(over="ignore", under="ignore"):
        narrowed = values.astype(np.float32).tolist()
    return ((step, tag + float_field(2, value)) for step, value in zip(steps.tolist(), narrowed, strict=True))


def _histogram(summary: Summary) -> bytes:
    edges, counts = bins(summary)
    totals = summary.min, summary.max, summary.count, summary.mean * summary.count, summary.l2 * summary.l2
    return b"".join(
        [
            *(double_field(number, total) for number, total in enumerate(totals, 1)),
            bytes_field(6, edges[1:].astype("<f8").tobytes()),
            bytes_field(7, counts.astype("<f8").tobytes()),
        ]
    )
