"""Spans as one line of TracesData."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, SpanContext, SpanKind, StatusCode

from otel_ml_exporters._otlp_json.common import attribute_list, quote, resource_head, scope_head

_KINDS = {
    SpanKind.INTERNAL: 1,
    SpanKind.SERVER: 2,
    SpanKind.CLIENT: 3,
    SpanKind.PRODUCER: 4,
    SpanKind.CONSUMER: 5,
}
# Bit 8 says that bit 9 is known, and bit 9 that the parent, or the linked span, is remote.
_LOCAL = 0x100
_REMOTE = 0x300


def encode_spans(spans: Iterable[ReadableSpan]) -> str:
    grouped: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for span in spans:
        grouped[resource_head(span.resource)][scope_head(span.instrumentation_scope)].append(_span(span))
    resources = []
    for resource, scopes in grouped.items():
        members = (f'{{{scope},"spans":[{",".join(encoded)}]}}' for scope, encoded in scopes.items())
        resources.append(f'{{{resource},"scopeSpans":[{",".join(members)}]}}')
    return f'{{"resourceSpans":[{",".join(resources)}]}}'


def _span(span: ReadableSpan) -> str:
    context, parent, status = span.context, span.parent, span.status
    flags = (_REMOTE if parent and parent.is_remote else _LOCAL) | context.trace_flags
    text = (
        f'{{{_identity(context)},"flags":{flags},"name":{quote(str(span.name))},"kind":{_KINDS[span.kind]},'
        f'"startTimeUnixNano":"{int(span.start_time or 0)}","endTimeUnixNano":"{int(span.end_time or 0)}",'
        f'"attributes":{attribute_list(span.attributes)}'
    )
    if parent:
        text += f',"parentSpanId":"{parent.span_id:016x}"'
    if events := span.events:
        text += f',"events":[{",".join(map(_event, events))}]'
    if links := span.links:
        text += f',"links":[{",".join(map(_link, links))}]'
    if span.dropped_attributes or span.dropped_events or span.dropped_links:
        text += _dropped("Attributes", span.dropped_attributes)
        text += _dropped("Events", span.dropped_events) + _dropped("Links", span.dropped_links)
    if status.status_code is StatusCode.UNSET:
        return f'{text},"status":{{}}}}'
    return (
        f'{text},"status":{{"code":{status.status_code.value},"message":{quote(status.description or "")}}}}}'
    )


def _identity(context: SpanContext) -> str:
    text = f'"traceId":"{context.trace_id:032x}","spanId":"{context.span_id:016x}"'
    state = context.trace_state
    return f'{text},"traceState":{quote(state.to_header())}' if state else text


def _dropped(what: str, count: int) -> str:
    return f',"dropped{what}Count":{count}' if count else ""


def _event(event: Event) -> str:
    return (
        f'{{"timeUnixNano":"{int(event.timestamp)}","name":{quote(str(event.name))},'
        f'"attributes":{attribute_list(event.attributes)}{_dropped("Attributes", event.dropped_attributes)}}}'
    )


def _link(link: Link) -> str:
    flags = (_REMOTE if link.context.is_remote else _LOCAL) | link.context.trace_flags
    return (
        f'{{{_identity(link.context)},"flags":{flags},'
        f'"attributes":{attribute_list(link.attributes)}{_dropped("Attributes", link.dropped_attributes)}}}'
    )
