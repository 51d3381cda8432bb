"""Where measurements go: into points that we build, or into the application's own meter provider."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import NumberDataPoint

from otel_ml._faults import warn_once
from otel_ml._version import __version__
from otel_ml.telemetry import names
from otel_ml.telemetry.aggregation import Point, Total, tensor_point
from otel_ml.telemetry.instruments import Instrument
from otel_ml.telemetry.outbox import Outbox
from otel_ml.telemetry.views import Stream, Views, recording_function
from otel_ml.tensors import Summary

MAX_SERIES = 200_000

Labels = tuple[str | None, ...]  # The values of an instrument's `keys`. None leaves one out.


class Meter(Protocol):
    def record(self, instrument: Instrument, labels: Labels, values: npt.NDArray[Any]) -> None:
        """Add to a histogram or a counter."""

    def gauge(self, instrument: Instrument, labels: Labels, value: float) -> None: ...

    def gauges(self, instrument: Instrument, labels: Labels, values: Mapping[str, float]) -> None:
        """Several gauges, by the last of their labels."""

    def snapshot(self, instrument: Instrument, labels: Labels, summary: Summary) -> None: ...

    def stamp(self, time: int) -> None:
        """Give one time to all gauges and snapshots since the last call."""


def _attributes(common: Mapping[str, Any], instrument: Instrument, labels: Labels) -> dict[str, Any]:
    return {**common, **{k: v for k, v in zip(instrument.keys, labels, strict=True) if v is not None}}


class _Series:
    __slots__ = ("attributes", "stream")

    def __init__(self, stream: Stream, attributes: Mapping[str, Any]) -> None:
        self.stream, self.attributes = stream, attributes


class PointMeter:
    """Builds points itself, so that each keeps its step's time and a histogram can hold negative values."""

    def __init__(self, views: Views, common: Mapping[str, Any], start: int) -> None:
        self._views, self._common, self._start = views, common, start
        self._fed: dict[tuple[str, Labels], tuple[_Series, ...]] = {}
        self._rows: dict[Hashable, list[_Series]] = {}
        self._series: dict[Hashable, _Series] = {}
        self._totals: dict[_Series, Total] = {}
        self._gauges: dict[_Series, float] = {}
        self._snapshots: dict[_Series, list[Summary]] = {}
        self._points: list[tuple[Stream, Point]] = []
        self.time = start

    def record(self, instrument: Instrument, labels: Labels, values: npt.NDArray[Any]) -> None:
        for series in self._fed_by(instrument, labels):
            self._total(series).add(values)

    def gauge(self, instrument: Instrument, labels: Labels, value: float) -> None:
        for series in self._fed_by(instrument, labels):
            if series.stream.form == "last":
                self._gauges[series] = value
            elif math.isfinite(value):
                self._total(series).add(np.array([value]))

    def gauges(self, instrument: Instrument, labels: Labels, values: Mapping[str, float]) -> None:
        # A summarised step sets five for each tensor, so their series are looked up together.
        key = instrument.name, labels, *values
        row = self._rows.get(key)
        if row is not None:
            self._gauges.update(zip(row, values.values(), strict=True))
            return
        for last, value in values.items():
            self.gauge(instrument, (*labels, last), value)
        fed = [self._fed_by(instrument, (*labels, last)) for last in values]
        if all(len(each) == 1 and each[0].stream.form == "last" for each in fed):
            self._rows[key] = [each[0] for each in fed]

    def snapshot(self, instrument: Instrument, labels: Labels, summary: Summary) -> None:
        for series in self._fed_by(instrument, labels):
            self._snapshots.setdefault(series, []).append(summary)

    def stamp(self, time: int) -> None:
        # Always later than the last: a time names one step, and Prometheus drops points out of order.
        self.time = time = max(time, self.time + 1)
        self._points += [
            (s.stream, NumberDataPoint(s.attributes, 0, time, v)) for s, v in self._gauges.items()
        ]
        self._points += [
            (s.stream, tensor_point(s.stream, summaries, s.attributes, time))
            for s, summaries in self._snapshots.items()
        ]
        self._gauges.clear()
        self._snapshots.clear()

    def take_points(self) -> list[tuple[Stream, Point]]:
        points, self._points = self._points, []
        return points

    def totals(self) -> list[tuple[Stream, Point]]:
        """Every histogram and counter, as of the latest stamp."""
        return [(s.stream, t.point(s.attributes, self._start, self.time)) for s, t in self._totals.items()]

    def _total(self, series: _Series) -> Total:
        if series not in self._totals:
            self._totals[series] = Total(series.stream)
        return self._totals[series]

    def _fed_by(self, instrument: Instrument, labels: Labels) -> tuple[_Series, ...]:
        fed = self._fed.get((instrument.name, labels))
        if fed is None:
            if len(self._fed) >= MAX_SERIES:
                warn_once("series", f"there are over {MAX_SERIES:,} metric series; later ones are left out")
                return ()
            attributes = _attributes(self._common, instrument, labels)
            fed = tuple(self._filtered(stream, attributes) for stream in self._views.streams(instrument))
            self._fed[instrument.name, labels] = fed
        return fed

    def _filtered(self, stream: Stream, attributes: dict[str, Any]) -> _Series:
        """Measurements whose surviving attributes are equal share a series."""
        kept = {key: value for key, value in attributes.items() if key in stream.keys}
        return self._series.setdefault((stream, *kept.items()), _Series(stream, names.SeriesAttributes(kept)))


class _Call(NamedTuple):
    instrument: Instrument
    labels: Labels
    values: list[float]


class ApplicationMeter:
    """Records through the API, under the application's own Views and readers.

    No API takes a finished histogram, so tensors arrive as their `ml.reduction` gauges only.
    """

    def __init__(self, provider: MeterProvider, common: Mapping[str, Any], outbox: Outbox) -> None:
        self._meter = provider.get_meter(names.SCOPE, __version__)
        self._common, self._outbox = common, outbox
        self._functions: dict[Instrument, Any] = {}
        self._calls: list[_Call] = []

    def record(self, instrument: Instrument, labels: Labels, values: npt.NDArray[Any]) -> None:
        self._calls.append(_Call(instrument, labels, values.tolist()))

    def gauge(self, instrument: Instrument, labels: Labels, value: float) -> None:
        self._calls.append(_Call(instrument, labels, [value]))

    def gauges(self, instrument: Instrument, labels: Labels, values: Mapping[str, float]) -> None:
        for last, value in values.items():
            self.gauge(instrument, (*labels, last), value)

    def snapshot(self, instrument: Instrument, labels: Labels, summary: Summary) -> None:
        pass

    def stamp(self, time: int) -> None:
        pass  # The provider stamps its points when it collects them.

    def hand_over(self) -> None:
        calls, self._calls = self._calls, []
        if calls:
            self._outbox.put(partial(self._make, calls), items=sum(len(call.values) for call in calls))

    def _make(self, calls: list[_Call]) -> None:
        for instrument, labels, values in calls:
            if instrument not in self._functions:
                self._functions[instrument] = recording_function(self._meter, instrument)
            record, attributes = self._functions[instrument], _attributes(self._common, instrument, labels)
            for value in values:
                record(value, attributes)
