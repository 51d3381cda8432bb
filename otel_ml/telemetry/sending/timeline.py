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
from otel_ml.telemetry.sending.exposition import prometheus_name
from otel_ml.telemetry.views import Stream

_MILLISECOND = 10**6
MAX_LEAD = 1000 * _MILLISECOND  # How far a point is moved, to get a millisecond of its own.

Points = list[tuple[Stream, Point]]


class Timeline:
    """A series is known by its attributes' identity, so each must keep one object."""

    def __init__(self) -> None:
        self.time = 0  # Of the latest point, as it is sent.
        self._given = 0  # And as it was given.
        self._taken = 0  # `time` at the last `take`.
        self._points: Points = []
        self._crowd: set[int] = set()  # The series that have a point in the latest millisecond.
        self._born: set[int] = set()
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
        for item in points:
            stream, point = item
            if stream not in self._streams:
                self._check_name(stream)
            total = stream.is_total
            if point.time_unix_nano != self._given or (total and id(point.attributes) in self._crowd):
                self._advance(point.time_unix_nano, always=total)
            if id(point.attributes) in self._crowd:
                continue
            self._crowd.add(id(point.attributes))
            if total and id(point.attributes) not in self._born:
                self._be_born(stream, point)
            self._points.append(
                item if self.time == self._given else (stream, replace(point, time_unix_nano=self.time))
            )

    def take(self) -> Points:
        points, self._points, self._taken = self._points, [], self.time
        return points

    def _advance(self, given: int, *, always: bool) -> None:
        self._given = given
        time = max(given, (self.time // _MILLISECOND + 1) * _MILLISECOND)
        if time - given <= MAX_LEAD or always:
            self.time = time
            self._crowd.clear()

    def _be_born(self, stream: Stream, point: Point) -> None:
        """A total starts from zero, or `rate` would miss all that came before its first point."""
        self._born.add(id(point.attributes))
        first = self._points[0][1].time_unix_nano if self._points else self.time
        time = self._taken or min(point.start_time_unix_nano, first)
        if time // _MILLISECOND < self.time // _MILLISECOND and time >= point.start_time_unix_nano:
            self._points.insert(0, (stream, zero_point(point, time)))

    def _check_name(self, stream: Stream) -> None:
        self._streams.add(stream)
        name = prometheus_name(stream)
        if (other := self._names.setdefault(name, stream.name)) != stream.name:
            warn_once(("collision", name), f"in Prometheus, {other} and {stream.name} are both {name}")
