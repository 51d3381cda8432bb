"""What takes measurements, and the one that makes points of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
from opentelemetry.sdk.metrics.export import NumberDataPoint

from otel_ml._faults import warn_once
from otel_ml.telemetry import names
from otel_ml.telemetry.aggregation import NO_EXAMPLES, Examples, Point, Total, fitted, tensor_point
from otel_ml.telemetry.instruments import Instrument
from otel_ml.telemetry.points import Column, Part, Points, SeriesAttributes, Snapshots
from otel_ml.telemetry.views import Stream, Views
from otel_ml.tensors import Summary

Labels = tuple[str | None, ...]  # The values of an instrument's `keys`. None leaves one out.

_WORTH_A_COLUMN = 4  # Gauges.


class Cap:
    """Limits the series that the user's names make. Tensors leave a tenth to scalars that come later."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._admitted: set[Hashable] = set()
        self.left_out: set[Hashable] = set()

    def admits(self, instrument: Instrument, series: Hashable) -> bool:
        if not instrument.open_ended or series in self._admitted:
            return True
        reserved = self._limit // 10 if names.TENSOR_NAME in instrument.keys else 0
        if len(self._admitted) < self._limit - reserved:
            self._admitted.add(series)
            return True
        self.left_out.add(hash(series))
        warn_once(
            "series",
            f"tensors and scalars have reached the cap of {self._limit:,} metric series, and later ones are "
            "left out. Merge or drop some with Views, or raise OTEL_ML_MAX_SERIES",
        )
        return False


class Meter(ABC):
    def __init__(self, cap: Cap) -> None:
        self.cap = cap
        self._observed: dict[tuple[str, Labels], float] = {}

    @abstractmethod
    def record(
        self,
        instrument: Instrument,
        labels: Labels,
        values: npt.NDArray[Any],
        examples: Examples = NO_EXAMPLES,
    ) -> None:
        """Add to a histogram or a counter."""

    @abstractmethod
    def gauge(self, instrument: Instrument, labels: Labels, value: float) -> None: ...

    @abstractmethod
    def snapshot(self, instrument: Instrument, labels: Labels, summary: Summary) -> None: ...

    @abstractmethod
    def stamp(self, time: int) -> None:
        """Give one time to all gauges and snapshots since the last call."""

    def gauges(self, instrument: Instrument, labels: Labels, values: Mapping[str, float]) -> None:
        """Several gauges, by the last of their labels."""
        for last, value in values.items():
            self.gauge(instrument, (*labels, last), value)

    def observe(self, instrument: Instrument, labels: Labels, value: float) -> None:
        """What a gauge, a counter or a level stands at."""
        if instrument.kind == "gauge":
            self.gauge(instrument, labels, value)
        elif value != (before := self._observed.get(key := (instrument.name, labels))):
            self._observed[key] = value
            self.record(instrument, labels, np.array([value - (before or 0)]))


def attributes_of(common: Mapping[str, Any], instrument: Instrument, labels: Labels) -> dict[str, Any]:
    return {**common, **{k: v for k, v in zip(instrument.keys, labels, strict=True) if v is not None}}


class _Series:
    __slots__ = ("attributes", "stream")

    def __init__(self, stream: Stream, attributes: SeriesAttributes) -> None:
        self.stream, self.attributes = stream, attributes


_Row = tuple[Stream, list[_Series]]


class PointMeter(Meter):
    """Builds points itself, so that each keeps its step's time and a histogram can hold negative values."""

    def __init__(self, views: Views, common: Mapping[str, Any], start: int, max_series: int) -> None:
        super().__init__(Cap(max_series))
        self._views, self._common, self._start = views, common, start
        self._fed: dict[tuple[str, Labels], tuple[_Series, ...]] = {}
        self._rows: dict[Hashable, _Row | None] = {}
        self._series: dict[Hashable, _Series] = {}
        self._totals: dict[_Series, Total] = {}
        self._gauges: dict[Stream, dict[_Series, float]] = defaultdict(dict)
        self._snapshots: dict[Stream, dict[_Series, list[Summary]]] = defaultdict(dict)
        self._parts: list[Part] = []
        self.time = 0

    def record(
        self,
        instrument: Instrument,
        labels: Labels,
        values: npt.NDArray[Any],
        examples: Examples = NO_EXAMPLES,
    ) -> None:
        for series in self._fed_by(instrument, labels):
            self._total(series).add(values, examples)

    def gauge(self, instrument: Instrument, labels: Labels, value: float) -> None:
        for series in self._fed_by(instrument, labels):
            if series.stream.form == "last":
                self._gauges[series.stream][series] = value
            elif math.isfinite(value):
                self._total(series).add(np.array([value]))

    def gauges(self, instrument: Instrument, labels: Labels, values: Mapping[str, float]) -> None:
        # A summarised step sets five for each tensor, so their series are looked up together.
        key = instrument.name, labels, *values
        if (row := self._rows.get(key)) is None and key not in self._rows:
            row = self._rows[key] = self._new_row(instrument, labels, values)
        if row is None:
            super().gauges(instrument, labels, values)
        else:
            self._gauges[row[0]].update(zip(row[1], values.values(), strict=True))

    def snapshot(self, instrument: Instrument, labels: Labels, summary: Summary) -> None:
        for series in self._fed_by(instrument, labels):
            self._snapshots[series.stream].setdefault(series, []).append(summary)

    def stamp(self, time: int) -> None:
        # Always later than the last: a time names one step, and Prometheus drops points out of order.
        self.time = time = max(time, self.time + 1)
        parts = self._parts
        for stream, gauges in self._gauges.items():
            if len(gauges) < _WORTH_A_COLUMN:
                parts += [(stream, NumberDataPoint(s.attributes, 0, time, v)) for s, v in gauges.items()]
            else:
                parts.append((stream, Column([s.attributes for s in gauges], list(gauges.values()), 0, time)))
        for stream, snapshots in self._snapshots.items():
            if stream.form == "exponential":
                summaries = [fitted(stream, each) for each in snapshots.values()]
                parts.append(
                    (stream, Snapshots([s.attributes for s in snapshots], summaries, time - 1, time))
                )
            else:
                parts += [(stream, tensor_point(stream, v, s.attributes, time)) for s, v in snapshots.items()]
        self._gauges.clear()
        self._snapshots.clear()

    def take_points(self) -> Points:
        parts, self._parts = self._parts, []
        return Points(parts)

    def totals(self) -> list[tuple[Stream, Point]]:
        """Every histogram and counter, as of the latest stamp."""
        return [(s.stream, t.point(s.attributes, self._start, self.time)) for s, t in self._totals.items()]

    def _total(self, series: _Series) -> Total:
        if series not in self._totals:
            self._totals[series] = Total(series.stream)
        return self._totals[series]

    def _new_row(self, instrument: Instrument, labels: Labels, lasts: Iterable[str]) -> _Row | None:
        """The series of some gauges, if a single stream keeps the last value of each."""
        streams = self._views.streams(instrument)
        if len(streams) != 1 or (stream := streams[0]).form != "last":
            return None
        shared = _kept(stream, attributes_of(self._common, instrument, (*labels, None)))
        own = instrument.keys[-1]
        each = (shared | {own: last} if own in stream.keys else shared for last in lasts)
        row = [self._series_of(instrument, stream, attributes) for attributes in each]
        return (stream, list(filter(None, row))) if all(row) else None  # The cap may leave some out.

    def _fed_by(self, instrument: Instrument, labels: Labels) -> tuple[_Series, ...]:
        fed = self._fed.get((instrument.name, labels))
        if fed is None:
            attributes, streams = (
                attributes_of(self._common, instrument, labels),
                self._views.streams(instrument),
            )
            found = (self._series_of(instrument, each, _kept(each, attributes)) for each in streams)
            fed = self._fed[instrument.name, labels] = tuple(filter(None, found))
        return fed

    def _series_of(self, instrument: Instrument, stream: Stream, kept: dict[str, Any]) -> _Series | None:
        """Measurements whose surviving attributes are equal share a series."""
        if not self.cap.admits(instrument, key := (stream, *kept, *kept.values())):
            return None
        return self._series.setdefault(key, _Series(stream, SeriesAttributes(kept)))


def _kept(stream: Stream, attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key in stream.keys}
