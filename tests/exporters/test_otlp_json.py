import base64
import json
import math
import weakref
from importlib.metadata import version

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common import metrics_encoder, trace_encoder
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import Buckets, InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_ml_exporters._otlp_json import common, encode_metrics, encode_spans
from tests.exporters.points import exponential, gauge, metrics_data

RESOURCE = Resource({"service.name": "é\n", "n": 1}, "https://example.test/resource")
REMOTE = trace.SpanContext(0xAB, 0xCD, True, trace.TraceFlags(1), trace.TraceState([("a", "1"), ("b", "2")]))


def parsed(line):
    assert "\n" not in line
    return json.loads(line, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def as_protobuf(line, message_type):
    """OTLP's JSON is protobuf's, but for ids in hex."""

    def rebase(node):
        for key in {"traceId", "spanId", "parentSpanId"} & node.keys():
            assert len(node[key]) == (32 if key == "traceId" else 16)
            node[key] = base64.b64encode(bytes.fromhex(node[key])).decode()
        return node

    parsed(line)
    return ParseDict(json.loads(line, object_hook=rebase), message_type())


def assert_same_spans(spans):
    official = trace_encoder.encode_spans(spans)
    ours = as_protobuf(encode_spans(spans), type(official))
    # The official encoder leaves out a span's trace flags and a link's trace state. The protocol has both.
    if version("opentelemetry-exporter-otlp-proto-common").startswith("1.27."):  # It omits this as well.
        for scope in (scope for resource in ours.resource_spans for scope in resource.scope_spans):
            scope.schema_url = ""
    for request in (official, ours):
        for span in (s for r in request.resource_spans for scope in r.scope_spans for s in scope.spans):
            span.flags &= ~0xFF
            for link in span.links:
                link.flags &= ~0xFF
                link.trace_state = ""
    assert str(ours) == str(official)


def test_spans_equal_the_official_encoders():
    memory = InMemorySpanExporter()
    limits = SpanLimits(max_span_attributes=2, max_events=2, max_links=1, max_link_attributes=1)
    for resource in (RESOURCE, Resource({})):
        provider = TracerProvider(resource=resource, span_limits=limits, shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(memory))
        tracer = provider.get_tracer("one", "1.0", "https://example.test/scope")
        parent = trace.set_span_in_context(trace.NonRecordingSpan(REMOTE))
        links = [trace.Link(REMOTE, {"a": 1, "b": 2})] * 2
        for kind in trace.SpanKind:
            with tracer.start_as_current_span(
                'a "span"', parent, kind, {"a": 1, "b": 2.5, "c": "x"}, links
            ) as span:
                span.set_status(trace.StatusCode.OK)
                for number in range(3):
                    span.add_event("event", {"number": number})
                with pytest.raises(KeyError), provider.get_tracer("two").start_as_current_span("child"):
                    raise KeyError("é")
        tracer.start_span("root").end()
    assert_same_spans(memory.get_finished_spans())


SCALARS = [st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.text()]
VALUES = st.one_of(*SCALARS, *(st.lists(each, min_size=1, max_size=3).map(tuple) for each in SCALARS))


@given(st.dictionaries(st.text(min_size=1, max_size=3), VALUES, max_size=4))
def test_any_attributes_equal_the_official_encoders(attributes):
    assert_same_spans(
        [ReadableSpan("a", REMOTE, resource=RESOURCE, attributes=attributes, start_time=1, end_time=2)]
    )


def test_every_kind_of_metric_equals_the_official_encoders():
    reader = InMemoryMetricReader()
    views = [
        View(instrument_name="exponential", aggregation=ExponentialBucketHistogramAggregation()),
        View(instrument_name="counter", attribute_keys={"kept"}),
    ]
    provider = MeterProvider([reader], RESOURCE, views=views, shutdown_on_exit=False)
    meter = provider.get_meter("one", "1.0")
    with trace.use_span(trace.NonRecordingSpan(REMOTE)):  # A sampled span, so that there are exemplars.
        meter.create_counter("counter", "s", "a \\ description").add(2**60, {"kept": 1, "filtered": "x"})
        meter.create_up_down_counter("up.down").add(-0.5)
        meter.create_gauge("gauge").set(0, {"list": ("a", "b")})
        for name in ("explicit", "exponential"):
            histogram = meter.create_histogram(name)
            for value in (0, 0.25, 7, 1e9):
                histogram.record(value)
    data = reader.get_metrics_data()
    official = metrics_encoder.encode_metrics(data)
    ours = as_protobuf(encode_metrics(data), type(official))
    assert len(ours.resource_metrics[0].scope_metrics[0].metrics) == 5
    assert str(ours) == str(official)


def points_of(*metrics):
    (scope,) = parsed(encode_metrics(metrics_data(*metrics)))["resourceMetrics"][0]["scopeMetrics"]
    bodies = (metric.get("gauge") or metric["exponentialHistogram"] for metric in scope["metrics"])
    return [point for body in bodies for point in body["dataPoints"]]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (math.nan, {"asDouble": "NaN"}),
        (-math.inf, {"asDouble": "-Infinity"}),
        (np.float32(0.5), {"asDouble": 0.5}),
        (np.float64("inf"), {"asDouble": "Infinity"}),
        (np.int64(2**62), {"asInt": str(2**62)}),
        (True, {"asInt": "1"}),
        (2**70, {"asDouble": 2.0**70}),
    ],
)
def test_numbers_are_spelled_as_otlp_says(value, expected):
    assert points_of(gauge("g", value, time=5)) == [{"attributes": [], "timeUnixNano": "5", **expected}]


def test_a_histogram_of_signed_values_has_no_sum():
    negative = Buckets(-3, np.array([1, 0, 2], np.uint64))
    (point,) = points_of(exponential("h", count=3, sum=None, negative=negative))
    assert point["negative"] == {"offset": -3, "bucketCounts": ["1", "0", "2"]}
    assert point["count"] == "3"
    assert not {"sum", "positive"} & point.keys()


def test_the_cache_tells_equal_values_of_different_types_apart():
    values = [1, True, 1.0, "1", (1,), (True,), [1.0], 0.0, -0.0] * 2
    encoded = [
        point["attributes"][0]["value"] for point in points_of(*(gauge("g", 0, {"k": v}) for v in values))
    ]
    assert len({json.dumps(value) for value in encoded}) == len(values) // 2


def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(common, "_MAX_SERIES", 100)
    resources = weakref.WeakSet()
    for number in range(1000):
        resources.add(resource := Resource({"k": number}))
        encode_metrics(metrics_data(gauge("g", 0, {"k": number}), resource=resource))
    assert len(common._series) <= 100
    assert len(resources) <= 256
