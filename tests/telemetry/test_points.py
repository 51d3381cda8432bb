"""Points in columns are the same points, however they are cut, timed or encoded."""

import numpy as np
import pytest
from opentelemetry.sdk.resources import Resource

import otel_ml
from otel_ml.telemetry import instruments
from otel_ml.telemetry.meters import PointMeter
from otel_ml.telemetry.points import Column, Points
from otel_ml.telemetry.sending import batches, wire
from otel_ml.telemetry.sending.timeline import MAX_LEAD, Timeline
from otel_ml.telemetry.views import Views
from otel_ml_exporters._otlp_json import encode_metrics

WEIGHTS = instruments.of_collection(otel_ml.Collection("weights"))
TENSORS = {"mixed": [-1.5, 0, 2e30], "positive": np.arange(70_000), "empty": [], "nan": [np.nan]}
FIGURES = {"min": -0.1, "max": float("inf"), "mean": float("nan"), "std": 3, "l2": np.float32(0.5)}


def steps(times):
    meter = PointMeter(Views(), {"ml.run.id": "r", "ml.rank": 0}, 1, 100)
    for number, time in enumerate(times):
        meter.gauge(instruments.STEP_NUMBER, ("train",), number)
        for name, values in TENSORS.items():
            meter.snapshot(WEIGHTS, ("train", name, None), otel_ml.summarize(values))
            meter.gauges(instruments.REDUCTION, ("train", "weights", name, None), FIGURES)
        meter.stamp(time)
    return meter.take_points()


def encoded(points, encode=encode_metrics):
    return encode(batches.metrics_data(Resource({}), points))


def test_a_step_is_a_few_objects():
    points = steps([10**18])
    assert len(points) == len(list(points)) == 1 + 6 * len(TENSORS)
    assert [isinstance(part, Column) for _, part in points.parts] == [False, True, True]


@pytest.mark.parametrize("encode", [encode_metrics, wire.encode_metrics], ids=["json", "protobuf"])
def test_columns_are_encoded_as_their_points_are(encode):
    points = steps([10**18, 2 * 10**18])
    assert encoded(points, encode) == encoded(list(points), encode)
    assert batches.weigh_points(points) == batches.weigh_points(list(points))


def test_any_cut_keeps_each_point_once():
    points = steps([10**18, 2 * 10**18])
    for start in range(0, len(points) + 2, 3):
        for stop in range(len(points) + 2):
            cut, expected = points[start:stop], list(points)[start:stop]
            assert isinstance(cut, Points) and len(cut) == len(expected)
            assert encoded(cut) == encoded(expected)


def test_crowded_columns_are_moved_and_thinned_as_their_points_are():
    points = steps(range(10**18, 10**18 + MAX_LEAD // 10**6 + 5))
    whole, singly = Timeline(), Timeline()
    whole.add(points)
    singly.add(list(points))
    assert len(whole) == len(singly) < len(points)

    def placed(timeline):
        return [(id(p.attributes), p.start_time_unix_nano, p.time_unix_nano) for _, p in timeline.take()]

    assert placed(whole) == placed(singly)
