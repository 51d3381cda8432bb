"""The cold path: a batch of calls becomes metrics, and is added to the statistics."""

from __future__ import annotations

import os
import time
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from otel_ml.recording.components.declaring import DURATION, Component
from otel_ml.store import components
from otel_ml.store.components import ComponentStats
from otel_ml.telemetry import instruments
from otel_ml.telemetry.aggregation import NO_EXAMPLES, Examples, Values
from otel_ml.telemetry.instruments import Instrument
from otel_ml.tensors import merge, summarize

if TYPE_CHECKING:
    from otel_ml.recording.components.ledger import Series
    from otel_ml.recording.pipeline import Pipeline

MAX_ERROR_TYPES = 20  # Of one series. A program can make classes as it runs.
OTHER_ERROR = "_OTHER"  # As the semantic conventions spell it.

Waiting = TypeVar("Waiting", "array[int]", list[Any])


class Totals:
    """Not thread-safe: the recorder lets one thread in at a time."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._stats: dict[Series, ComponentStats] = {}
        self._error_types: dict[Series, set[str]] = {}
        self._token = os.urandom(4).hex()
        self._stored = True
        self._counted_at = time.time()
        self._earlier: list[ComponentStats] = []  # What files with earlier tokens hold.

    def count(self, all_series: Iterable[Series]) -> dict[Series, ComponentStats]:
        """Returns the totals of those that had new calls."""
        busy = [series for series in all_series if series.durations or series.notable]
        if busy:
            if self._stored and time.time() - self._counted_at > components.LONGEST_PAUSE:
                self._earlier, self._stats, self._token = self.stats(), {}, os.urandom(4).hex()
            self._stored, self._counted_at = False, time.time()
            for series in busy:
                self._count(series)
            self._pipeline.destinations.publish(None)
        return {series: self._stats[series] for series in busy}

    def stats(self) -> list[ComponentStats]:
        return components.merged([*self._earlier, *self._rows()])

    def store(self, *, ended: bool = False) -> None:
        # After a long pause, its file may have been folded.
        ends_file = ended and self._stats and time.time() - self._counted_at < components.LONGEST_PAUSE
        if (ends_file or not self._stored) and (folder := self._pipeline.folder) is not None:
            data = components.encode(components.merged(self._rows()), ended=ended)
            folder.write_file(components.file_of(folder.worker, self._token), data)
            folder.written = True
        self._stored = True

    def _rows(self) -> list[ComponentStats]:
        return [row for series, row in self._stats.items() if series.component.histogram]

    def _count(self, series: Series) -> None:
        durations, notable, first_items = (
            _take(series.durations),
            _take(series.notable),
            _take(series.first_items),
        )
        by_error: dict[str | None, tuple[array[int], dict[int, Any]]] = {None: (durations, {})}
        for took, error, example in notable:
            taken, examples = by_error.setdefault(error and self._error_type(series, error), (array("Q"), {}))
            if example is not None:
                examples[len(taken)] = example
            taken.append(took)

        stats = self._stats.get(series) or ComponentStats(series.pipeline, series.name, series.mode)
        labels, parts = (series.name, series.pipeline, series.mode), [stats.duration]
        for error, (taken, examples) in by_error.items():
            if taken:
                parts.append(summarize(seconds := _seconds(taken)))
                for histogram in _histograms(series.component):
                    self._record(histogram, (*labels, error), seconds, examples)
        failed = sum(error is not None for _, error, _ in notable)
        stats = stats._replace(errors=stats.errors + failed, duration=merge(parts))
        if series.recursive:
            stats = stats._replace(recursive=stats.sum)
        if first_items:
            stats = stats._replace(
                first_item=merge([stats.first_item, summarize(seconds := _seconds(first_items))])
            )
            if series.component.histogram is not None:
                self._record(instruments.FIRST_ITEM, labels, seconds)
        self._stats[series] = stats

    def _record(
        self,
        histogram: Instrument,
        labels: tuple[str | None, ...],
        seconds: Values,
        examples: Examples = NO_EXAMPLES,
    ) -> None:
        for meter in self._pipeline.destinations.meters:
            meter.record(histogram, labels, seconds, examples)

    def _error_type(self, series: Series, error: str) -> str:
        known = self._error_types.setdefault(series, set())
        if len(known) < MAX_ERROR_TYPES:
            known.add(error)
        return error if error in known else OTHER_ERROR


def _take(waiting: Waiting) -> Waiting:
    taken = waiting[:]
    del waiting[: len(taken)]  # Other threads may have appended meanwhile.
    return taken


def _seconds(nanoseconds: array[int]) -> Values:
    return np.maximum(np.frombuffer(nanoseconds, np.int64), 1) / 1e9  # A coarse clock may not have moved.


def _histograms(component: Component) -> tuple[Instrument, ...]:
    if component.histogram is None:
        return ()
    ours = instruments.COMPONENT_DURATION
    own = ours._replace(name=component.histogram, bounds=component.buckets or ours.bounds)
    return (own,) if own.name == DURATION else (ours, own)
