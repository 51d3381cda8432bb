"""Our encoding of metrics is the stock one."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import SpanContext

import otel_ml
from otel_ml.telemetry import instruments, system
from otel_ml.telemetry.aggregation import Example
from otel_ml.telemetry.meters import PointMeter
from otel_ml.telemetry.points import Points
from otel_ml.telemetry.sending import batches, wire
from otel_ml.telemetry.views import Views

INTEGERS = st.integers(-(2**63), 2**63 - 1)
VALUES = st.text() | st.booleans() | INTEGERS | st.floats() | st.lists(st.text(), min_size=1)


@given(
    resource=st.dictionaries(st.text(min_size=1), VALUES, max_size=4),
    name=st.text() | st.just("long" * 2000),
    scalar=st.floats() | INTEGERS,
    tensor=st.lists(st.floats(width=32), max_size=20),
    repeats=st.sampled_from([1, 200, 5000]),
    durations=st.lists(st.floats(0, 1000), min_size=1, max_size=5),
)
def test_any_points(resource, name, scalar, tensor, repeats, durations):
    meter = PointMeter(Views(), {"ml.run.id": "r", "ml.rank": 3}, 10**18, 100)
    meter.gauge(instruments.SCALAR, ("train", name), scalar)
    meter.gauges(instruments.REDUCTION, ("train", "weights", name, None), dict.fromkeys("abcde", scalar))
    weights = instruments.of_collection(otel_ml.Collection("weights"))
    meter.snapshot(weights, ("train", name, None), otel_ml.summarize(np.repeat(tensor, repeats)))
    example = Example(SpanContext(2**127 + 1, 5, False), 10**18)
    meter.record(instruments.STEP_DURATION, ("eval",), np.array(durations), {0: example})
    meter.record(instruments.SAMPLES, ("eval",), np.array([repeats]))
    meter.observe(system.MEMORY, (), -repeats)
    meter.stamp(2 * 10**18)
    data = batches.metrics_data(Resource(resource), Points([*meter.take_points().parts, *meter.totals()]))
    expected = encode_metrics(data)
    assert (
        type(expected).FromString(wire.encode_metrics(data)).SerializeToString()
        == expected.SerializeToString()
    )
