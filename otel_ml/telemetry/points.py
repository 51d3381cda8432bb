"""Points on their way out.

A summarised step makes six for each tensor. As objects they would cost as much as summarising it does, and
keep the garbage collector busy while they wait to be sent. So they travel in columns, which our own encoders
read as they are. To everyone else, each class here is a sequence of the SDK's points.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from opentelemetry.sdk.metrics import export

from otel_ml.telemetry.aggregation import Point, exponential_point
from otel_ml.telemetry.views import Stream

# Also for snapshots, each with a start time of its own: Prometheus refuses delta, or sums it up.
_CUMULATIVE = export.AggregationTemporality.CUMULATIVE


class SeriesAttributes(dict[str, Any]):
    """A series' attributes. They never change, so an exporter may keep its encoding of them here."""

    json: str | None = None
    protobuf: bytes | None = None
    weight: int | None = None


@dataclass(frozen=True, slots=True)
class Column:
    """What several series of one stream stand at, at one time."""

    attributes: Sequence[SeriesAttributes]
    values: Sequence[Any]
    start_time_unix_nano: int
    time_unix_nano: int

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> Column:
        return replace(self, attributes=self.attributes[rows], values=self.values[rows])

    def __iter__(self) -> Iterator[Point]:
        return map(self._point, self.attributes, self.values)

    def _point(self, attributes: SeriesAttributes, value: Any) -> Point:
        return export.NumberDataPoint(attributes, self.start_time_unix_nano, self.time_unix_nano, value)


class Snapshots(Column):
    """Its values are summaries that fit their stream."""

    __slots__ = ()

    def _point(self, attributes: SeriesAttributes, value: Any) -> Point:
        return exponential_point(value, attributes, self.start_time_unix_nano, self.time_unix_nano)


Part = tuple[Stream, Point | Column]


class Points(Sequence[tuple[Stream, Point]]):
    """Points with their streams, in order."""

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self.parts = list(parts)
        self._length = sum([_size(part) for _, part in self.parts])

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[Stream, Point]]:
        return ((stream, point) for stream, part in self.parts for point in _each(part))

    def __getitem__(self, rows: Any) -> Any:
        if not isinstance(rows, slice) or rows.step is not None:
            return list(self)[rows]
        start, stop, _ = rows.indices(self._length)
        return Points(self.parts if stop - start == self._length else self._between(start, stop))

    def append(self, part: Part) -> None:
        self.parts.append(part)
        self._length += _size(part[1])

    def prepend(self, part: Part) -> None:
        self.parts.insert(0, part)
        self._length += _size(part[1])

    def _between(self, start: int, stop: int) -> Iterator[Part]:
        for stream, part in self.parts:
            if stop <= max(start, 0):
                return
            if start < (size := _size(part)):
                yield stream, part[max(start, 0) : stop] if isinstance(part, Column) else part
            start, stop = start - size, stop - size


class DataPoints(Sequence[Point]):
    """One metric's, where some are in columns."""

    def __init__(self, parts: list[Point | Column]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(_size, self.parts))

    def __getitem__(self, index: Any) -> Any:
        return self._points[index]

    @cached_property
    def _points(self) -> list[Point]:
        return [point for part in self.parts for point in _each(part)]


def parts_of(points: Iterable[Any]) -> Iterable[Any]:
    """The same points, with those that are in columns left so."""
    return points.parts if isinstance(points, Points | DataPoints) else points


def as_metrics(parts: Iterable[Part]) -> list[export.Metric]:
    """Streams that differ only in their buckets are one metric, since each point has its own."""
    groups: dict[tuple[str, str], tuple[Stream, list[Any]]] = {}
    for stream, part in parts:
        groups.setdefault((stream.name, stream.form), (stream, []))[1].append(part)
    return [export.Metric(s.name, s.description, s.unit, _data(s, group)) for s, group in groups.values()]


def _data(stream: Stream, parts: list[Any]) -> export.DataT:
    points: Any = DataPoints(parts) if any(isinstance(part, Column) for part in parts) else parts
    if stream.form == "last":
        return export.Gauge(points)
    if stream.form == "sum":
        return export.Sum(points, _CUMULATIVE, stream.monotonic)
    if stream.form == "explicit":
        return export.Histogram(points, _CUMULATIVE)
    return export.ExponentialHistogram(points, _CUMULATIVE)


def _size(part: Point | Column) -> int:
    return len(part) if isinstance(part, Column) else 1


def _each(part: Point | Column) -> Iterable[Point]:
    return part if isinstance(part, Column) else (part,)
