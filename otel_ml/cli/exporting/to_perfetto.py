"""A timeline as Chrome trace JSON. Each worker has a track of every step for each mode, then its spans."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np

from otel_ml.cli.contents import Contents
from otel_ml.cli.exporting.spans import Span, batches
from otel_ml.cli.exporting.target import Target
from otel_ml.store.errors import RunError
from otel_ml.store.table import FAILED, SKIPPED, StepBlock

Event = dict[str, Any]

_FIRST_SPAN_TRACK = 10  # Those below are numbered after the modes.
_MAX_SPAN_TRACKS = 256
_REMEMBERED_SPANS = 4096


def write(contents: Contents, target: Target) -> None:
    # Microseconds since 1970 leave a double too little precision to keep a child inside its parent.
    origin = min(_starts(contents), default=None)
    if origin is None:
        raise RunError(
            f"{contents.run.path} has no timed steps and no spans, so there is no timeline to draw"
        )
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    with target.single_file("trace.json") as file:
        about = {"run_id": contents.run.run_id, "start_unix_ns": str(origin)}
        file.write(f'{{"displayTimeUnit":"ms","otherData":{encode(about)},"traceEvents":['.encode())
        separator = "\n"
        for process, worker in enumerate(contents.workers, 1):
            for event in _events(contents, worker, origin):
                file.write(f"{separator}{encode({**event, 'pid': process})}".encode())
                separator = ",\n"
        file.write(b"\n]}\n")


def _starts(contents: Contents) -> Iterator[int]:
    for worker in contents.workers:
        tables = (contents.table(mode, worker) for mode in contents.modes)
        yield from (int(table.starts.min()) for table in tables if len(table.starts))
        yield from (span.start for batch in batches(contents, worker) for span in batch)


def _events(contents: Contents, worker: str, origin: int) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "args": {"name": worker}}
    for mode in contents.modes:
        table = contents.table(mode, worker)
        if len(table.steps):
            yield _track_name(mode.value, f"{mode.name.lower()} steps")
            yield from _steps(table, origin)
            yield from _counters(table, origin)
    yield from _spans(batches(contents, worker), origin)


def _track_name(track: int, name: str) -> Event:
    return {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}


def _slice(name: str, track: int, start: int, duration: int, details: dict[str, Any]) -> Event:
    return {
        "ph": "X",
        "name": name,
        "tid": track,
        "ts": start / 1000,
        "dur": duration / 1000,
        "args": details,
    }


def _steps(table: StepBlock, origin: int) -> Iterator[Event]:
    """The table knows how long each phase took, but not when: only spans can draw them."""
    name = f"{table.mode.name.lower()} step"
    phases = {f"{phase} ms": spent.tolist() for phase, spent in table.phases.items()}
    columns = (column.tolist() for column in (table.steps, table.starts, table.durations, table.flags))
    for row, (step, start, duration, flags) in enumerate(zip(*columns, strict=True)):
        details = {
            "step": step,
            **{key: spent[row] / 1e6 for key, spent in phases.items() if spent[row] >= 0},
        }
        details.update(
            (word, True) for word, flag in (("failed", FAILED), ("skipped", SKIPPED)) if flags & flag
        )
        yield _slice(name, table.mode.value, start - origin, duration, details)


def _counters(table: StepBlock, origin: int) -> Iterator[Event]:
    """Each scalar at the end of its step, wherever it changed."""
    for name, (steps, values) in table.scalars.items():
        drawable = np.isin(steps, table.steps) & np.isfinite(values)
        rows = np.searchsorted(table.steps, steps[drawable])
        times = (table.starts[rows] + table.durations[rows] - origin) / 1000
        previous = None
        for time, value in zip(times.tolist(), values[drawable].tolist(), strict=True):
            if value != previous:
                yield {"ph": "C", "name": name, "ts": time, "args": {table.mode.name.lower(): value}}
            previous = value


def _spans(lines: Iterator[list[Span]], origin: int) -> Iterator[Event]:
    tracks: list[_Track] = []
    for batch in lines:
        for span in sorted(batch, key=lambda span: (span.end, -span.start)):
            number = next((number for number, track in enumerate(tracks) if track.take(span)), len(tracks))
            if number == len(tracks) < _MAX_SPAN_TRACKS:
                tracks.append(_Track(span))
                yield _track_name(_FIRST_SPAN_TRACK + number, f"spans {number + 1}" if number else "spans")
            duration = span.end - span.start
            yield _slice(
                span.name, _FIRST_SPAN_TRACK + number, span.start - origin, duration, span.attributes
            )


class _Track:
    """Viewers drop slices that overlap on a track without nesting. Children come before their parents."""

    def __init__(self, first: Span) -> None:
        self._outermost = [(first.start, first.end)]

    def take(self, span: Span) -> bool:
        outermost = self._outermost
        first, past = bisect_left(outermost, (span.start, 0)), bisect_left(outermost, (span.end, 0))
        starts_in_another = first and outermost[first - 1][1] > span.start
        ends_in_another = past and outermost[past - 1][1] > span.end
        if starts_in_another or ends_in_another:
            return False
        outermost[first:past] = [(span.start, span.end)]
        if len(outermost) > 2 * _REMEMBERED_SPANS:
            outermost[:_REMEMBERED_SPANS] = [(outermost[0][0], outermost[_REMEMBERED_SPANS - 1][1])]
        return True
