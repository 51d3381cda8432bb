"""Spans, points and steps as plain data, without what would differ from one run or release to the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opentelemetry.sdk.metrics import export
from opentelemetry.trace import SpanContext, StatusCode

from otel_ml.store.table import FAILED, SKIPPED, StepBlock
from otel_ml.telemetry.aggregation import Point
from otel_ml.telemetry.views import Stream
from otel_ml.testing._clock import Clock

Plain = dict[str, Any]

_DIGITS = 5  # Of a second, as the clock's resolution has them.


class _Ids:
    """Counts traces and spans from 1, as it first meets them."""

    def __init__(self) -> None:
        self._traces: dict[int, int] = {}
        self._spans: dict[int, int] = {}

    def of(self, span: SpanContext) -> Plain:
        return {
            "trace_id": self._traces.setdefault(span.trace_id, len(self._traces) + 1),
            "span_id": self._spans.setdefault(span.span_id, len(self._spans) + 1),
        }


def spans(ended: Iterable[Any], clock: Clock) -> list[Plain]:
    """The SDK's, in the order in which they began. A step comes before the phase that it begins with."""
    ids, found = _Ids(), []
    for span in sorted(ended, key=lambda each: (each.start_time, -each.end_time)):
        parent = span.parent and ids.of(span.parent)["span_id"]
        plain = {
            "name": span.name,
            **ids.of(span.context),
            "parent_id": parent,
            "start": clock.elapsed(span.start_time) / 1e9,
            "end": clock.elapsed(span.end_time) / 1e9,
            "attributes": _attributes(span.attributes),
        }
        rare = {
            "error": span.status.description if span.status.status_code is StatusCode.ERROR else None,
            "events": [{"name": e.name, "attributes": _attributes(e.attributes)} for e in span.events],
            "links": [ids.of(link.context) for link in span.links],
        }
        found.append(plain | {key: value for key, value in rare.items() if value})
    return found


def points(
    of_steps: Iterable[tuple[Stream, Point]], totals: Iterable[tuple[Stream, Point]], clock: Clock
) -> list[Plain]:
    timed = sorted(of_steps, key=lambda each: (each[1].time_unix_nano, _series(each)))
    return [
        *(_point(*each) | {"time": clock.elapsed(each[1].time_unix_nano) / 1e9} for each in timed),
        *(_point(*each) for each in sorted(totals, key=_series)),
    ]


def steps(block: StepBlock, clock: Clock) -> Iterator[Plain]:
    for row, number in enumerate(block.steps.tolist()):
        lasted = {name: int(column[row]) for name, column in sorted(block.phases.items())}
        flags = {"failed": block.flags[row] & FAILED, "skipped": block.flags[row] & SKIPPED}
        yield {
            "step": number,
            "start": clock.elapsed(int(block.starts[row])) / 1e9,
            "duration": int(block.durations[row]) / 1e9,
            "phases": {name: nanoseconds / 1e9 for name, nanoseconds in lasted.items() if nanoseconds >= 0},
            **{name: True for name, is_set in flags.items() if is_set},
        }


def _point(stream: Stream, point: Point) -> Plain:
    plain: Plain = {"name": stream.name, "attributes": _attributes(point.attributes)}
    if isinstance(point, export.NumberDataPoint):
        return plain | {"value": point.value}
    figures: Plain = {"sum": point.sum, "min": point.min, "max": point.max}
    if stream.unit == "s":
        figures = {key: round(value, _DIGITS) for key, value in figures.items()}
    plain |= {"count": point.count, **figures}
    if isinstance(point, export.HistogramDataPoint):
        counts = zip((*point.explicit_bounds, float("inf")), point.bucket_counts, strict=True)
        return plain | {"buckets": {bound: count for bound, count in counts if count}}
    signs = {"positive": point.positive, "negative": point.negative}
    return plain | {
        "scale": point.scale,
        "zero_count": point.zero_count,
        **{sign: _filled(each.offset, each.bucket_counts) for sign, each in signs.items()},
    }


def _filled(offset: int, counts: Iterable[int]) -> dict[int, int]:
    return {index: int(count) for index, count in enumerate(counts, offset) if count}


def _attributes(attributes: Mapping[str, Any] | None) -> Plain:
    return dict(sorted((attributes or {}).items()))


def _series(item: tuple[Stream, Point]) -> tuple[str, str]:
    return item[0].name, repr(_attributes(item[1].attributes))
