"""Take from tensors what their collections need, at once, before the program changes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from otel_ml import tensors
from otel_ml._faults import warn_once
from otel_ml.recording.catalog import Use
from otel_ml.telemetry.step import Reading, Step


@dataclass
class _Summaries:
    readings: list[Reading]
    pending: tensors.Pending

    def ready(self) -> bool:
        return self.pending.ready()

    def finish(self, step: Step) -> None:
        for reading, summary in zip(self.readings, self.pending.result(), strict=True):
            reading.summary = summary


def read(step: Step, found: Iterable[tuple[str, Any, Sequence[Use]]], *, settled: bool) -> list[Reading]:
    """Read each `(name, array, uses)` into `step`. What cannot be read is skipped, with one warning."""
    readings, to_summarise = [], []
    for name, array, uses in found:
        try:
            if not tensors.has_data(array):
                continue  # A lazy parameter is picked up once it has values.
            reading = _read_whole(name, array, uses)
        except Exception as error:  # The array is the user's, and so are the ways in which it can fail.
            _skip(name, error)
            continue
        reading.settled = settled
        readings.append(reading)
        if any(use.measured for use in uses):
            to_summarise.append((reading, array))
    failed = _summarise(step, to_summarise)
    readings = [reading for reading in readings if reading.name not in failed]
    for reading in readings:
        step.keep(reading)
    return readings


def _read_whole(name: str, array: Any, uses: Sequence[Use]) -> Reading:
    collections = tuple([use.name for use in uses])
    reading = Reading(name, collections, tensors.shape_of(array), shard=tensors.is_shard(array))
    if any(use.raw for use in uses):
        try:
            reading.raw = tensors.to_numpy(array)
        except ValueError as error:
            warn_once(("raw", name), f"the values of {name!r} are not saved: {error}")
    if asked := {each for use in uses if not use.from_summary for each in use.reductions}:
        reading.reductions = tensors.reduce(array, asked)
    return reading


def _summarise(step: Step, wanted: list[tuple[Reading, Any]]) -> set[str]:
    """Returns the names of those that have nothing to show."""
    if not wanted:
        return set()
    try:
        pending = tensors.summarize_later([array for _, array in wanted])
    except Exception as error:
        if len(wanted) > 1:
            return set().union(*(_summarise(step, [one]) for one in wanted))
        reading = wanted[0][0]
        if reading.raw is not None:
            return set()  # Text, which can be saved but not summarised.
        _skip(reading.name, error)
        return {reading.name}
    late = _Summaries([reading for reading, _ in wanted], pending)
    if late.ready():
        late.finish(step)
    else:
        step.wait_for(late)
    return set()


def _skip(name: str, error: Exception) -> None:
    warn_once(("tensor", name), f"the tensor {name!r} is not recorded: {error}")
