"""As much of a run's stored spans as a timeline needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_ml.cli.contents import Contents
from otel_ml.cli.replaying.decoding import any_value

_ERROR = 2


class Span(NamedTuple):
    name: str
    start: int
    end: int
    attributes: dict[str, object]


def batches(contents: Contents, worker: str) -> Iterator[list[Span]]:
    """Each stored line's spans. A live run gives the same each time, since `contents` holds it still."""
    return contents.stored.streams.documents(worker, "spans", _spans)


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
