"""Put points in an order, and at times, that Prometheus takes without losing any.

It keeps one point a millisecond in each series. It drops a point that is older than one before it, and
refuses a whole request for one that is older than the resource's last request.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from otel_ml._faults import warn_once
from otel_ml.telemetry.aggregation import Point, zero_point
from otel_ml.telemetry.points import Column, Points, parts_of
from otel_ml.telemetry.sending.exposition import prometheus_name
from otel_ml.telemetry.views import Stream

_MILLISECOND = 10**6
MAX_LEAD = 1000 * _MILLISECOND  # How far a point is moved, to get a millisecond of its own.


class Timeline:
    """A series is known by its attributes' identity, so each must keep one object."""

    def __init__(self) -> None:
        self.time = 0  # Of the latest point, as it is sent.
        self._given = 0  # And as it was given.
        self._taken = 0  # `time` at the last `take`.
        self._points = Points()
        self._occupied: set[int] = set()  # The series that have a point in the latest millisecond.
        self._started: set[int] = set()
        self._names: dict[str, str] = {}
        self._streams: set[Stream] = set()

    def __len__(self) -> int:
        return len(self._points)

    @property
    def lead(self) -> int:
        """How far the latest point was moved."""
        return self.time - self._given

    def add(self, points: Iterable[tuple[Stream, Any]]) -> None:
        """Points that share a time still do afterwards."""
        for stream, part in parts_of(points):
            if stream not in self._streams:
                self._check_name(stream)
            if isinstance(part, Column):
                self._add_column(stream, part)
            else:
                self._add_point(stream, part)

    def take(self) -> Points:
        points, self._points, self._taken = self._points, Points(), self.time
        return points

    def _add_column(self, stream: Stream, column: Column) -> None:
        if column.time_unix_nano != self._given:
            self._advance(column.time_unix_nano, always=False)
        series = set(map(id, column.attributes))
        if self._occupied.isdisjoint(series):
            self._occupied |= series
            self._points.append((stream, replace(column, time_unix_nano=self.time)))
        else:
            for point in column:
                self._add_point(stream, point)

    def _add_point(self, stream: Stream, point: Point) -> None:
        total, series = stream.is_total, id(point.attributes)
        if point.time_unix_nano != self._given or (total and series in self._occupied):
            self._advance(point.time_unix_nano, always=total)
        if series in self._occupied:
            return
        self._occupied.add(series)
        if total and series not in self._started:
            self._start_from_zero(stream, point)
        moved = point if self.time == self._given else replace(point, time_unix_nano=self.time)
        self._points.append((stream, moved))

    def _advance(self, given: int, *, always: bool) -> None:
        self._given = given
        time = max(given, (self.time // _MILLISECOND + 1) * _MILLISECOND)
        if time - given <= MAX_LEAD or always:
            self.time = time
            self._occupied.clear()

    def _start_from_zero(self, stream: Stream, point: Point) -> None:
        """A total starts from zero, or `rate` would miss all that came before its first point."""
        self._started.add(id(point.attributes))
        first = self._points.parts[0][1].time_unix_nano if self._points else self.time
        time = self._taken or min(point.start_time_unix_nano, first)
        if time // _MILLISECOND < self.time // _MILLISECOND and time >= point.start_time_unix_nano:
            self._points.prepend((stream, zero_point(point, time)))

    def _check_name(self, stream: Stream) -> None:
        self._streams.add(stream)
        name = prometheus_name(stream)
        if (other := self._names.setdefault(name, stream.name)) != stream.name:
            warn_once(("collision", name), f"in Prometheus, {other} and {stream.name} are both {name}")
