"""Read the spans in a run's OTLP JSON lines, a line at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_ml._faults import warn_once
from otel_ml.cli.replaying.decoding import any_value
from otel_ml.store import layout
from otel_ml.store.errors import DamagedData
from otel_ml.store.folder import open_folder
from otel_ml.store.limits import MAX_JSON_BYTES, load_json
from otel_ml.store.window import Window

_ERROR = 2


class Span(NamedTuple):
    name: str
    start: int
    end: int
    attributes: dict[str, object]


class SpanLines:
    """The files as they were when this was made, so that a live run reads the same each time."""

    def __init__(self, path: str, finished: bool) -> None:
        self._folder, self._finished = open_folder(path), finished
        self._sizes = self._folder.files(layout.WORKERS, depth=2)

    def batches(self, worker: str) -> Iterator[list[Span]]:
        """Each line's spans. A damaged line is left out, with a warning."""
        matches = filter(None, map(layout.SEGMENT_FILE.fullmatch, self._sizes))
        for match in sorted(matches, key=lambda match: int(match[3])):
            if (layout.decode_worker(match[1]), match[2]) == (worker, "spans"):
                yield from self._read(f"{layout.WORKERS}/{match[0]}", self._sizes[match[0]])

    def _read(self, name: str, size: int) -> Iterator[list[Span]]:
        file, start = Window(self._folder, name, size), 0
        while start < size:
            end = file.find(b"\n", start)
            try:
                if end - start > MAX_JSON_BYTES:
                    raise DamagedData(f"a line of more than {MAX_JSON_BYTES} bytes")
                yield _spans(load_json(file.read(start, end - start)))
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                if end < size or self._finished:  # Else it may still be being written.
                    path = f"{self._folder.path}/{name}"
                    warn_once(
                        ("damaged", path), f"{path} is damaged, and only what is whole is read: {error}"
                    )
            start = end + 1


def _spans(document: dict[str, Any]) -> list[Span]:
    scopes = (scope for resource in document["resourceSpans"] for scope in resource.get("scopeSpans", ()))
    spans = (_span(span) for scope in scopes for span in scope.get("spans", ()))
    return [span for span in spans if 0 < span.start <= span.end < 2**63]


def _span(span: dict[str, Any]) -> Span:
    attributes = {str(pair["key"]): any_value(pair["value"]) for pair in span.get("attributes", ())}
    if (status := span.get("status", {})).get("code") == _ERROR:
        attributes["error"] = str(status.get("message") or "yes")
    attributes["trace_id"] = str(span["traceId"])
    return Span(str(span["name"]), int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"]), attributes)
