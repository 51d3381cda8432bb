"""Collections are Views, and the user's Views rename, merge, rescale and drop."""

import numpy as np
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import (
    DropAggregation,
    ExplicitBucketHistogramAggregation,
    ExponentialBucketHistogramAggregation,
    SumAggregation,
    View,
)

import otel_ml
from otel_ml import Collection

A, B = np.random.default_rng(0).lognormal(size=(2, 500)) * [[1], [300]]


def recorded_with(record, *views, **settings):
    with record(views=views, **settings) as recorded:
        for _ in otel_ml.steps(range(1)):
            otel_ml.save_scalar("loss", 1.0)
            otel_ml.save_tensor("gradient/a", A)
            otel_ml.save_tensor("gradient/b", B)
            otel_ml.save_tensor("weight", -A)
    return recorded


def buckets(point):
    counts = point["positive"]["bucketCounts"]
    return point.get("scale", 0), {
        point["positive"].get("offset", 0) + i: int(n) for i, n in enumerate(counts) if int(n)
    }


def sdk_buckets(view, *arrays):
    """What the SDK itself makes of the same values under the same View."""
    reader = InMemoryMetricReader()
    histogram = MeterProvider([reader], views=[view]).get_meter("m").create_histogram("ml.tensor.gradients")
    for value in np.concatenate(arrays):
        histogram.record(value)
    (point,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics[0].data.data_points
    return point.scale, {
        point.positive.offset + i: n for i, n in enumerate(point.positive.bucket_counts) if n
    }


def test_a_collections_own_view_is_what_applies_by_default(record):
    view = Collection("gradients").view()
    plain, viewed = (recorded_with(record, *views).points("ml.tensor.gradients") for views in ([], [view]))
    assert [point["ml.tensor.name"] for point in viewed] == ["gradient/a", "gradient/b"]
    assert [*map(buckets, plain)] == [*map(buckets, viewed)] == [sdk_buckets(view, A), sdk_buckets(view, B)]


@pytest.mark.parametrize(("max_size", "max_scale"), [(512, 3), (160, 1), (20, 3), (7, 20), (2, 0)])
def test_merging_and_rescaling_give_exactly_the_sdks_histogram(record, max_size, max_scale):
    aggregation = ExponentialBucketHistogramAggregation(max_size, max_scale)
    view = Collection("gradients").view(attribute_keys={"ml.mode"}, aggregation=aggregation)
    (point,) = recorded_with(record, view).points("ml.tensor.gradients")
    assert buckets(point) == sdk_buckets(view, A, B)
    assert (point["ml.mode"], point["min"], point["max"]) == ("train", A.min(), B.max())
    assert "ml.tensor.name" not in point and point["sum"] == pytest.approx(A.sum() + B.sum())


def test_two_views_make_two_streams_and_one_name_merges_two_instruments(record):
    recorded = recorded_with(
        record,
        View(instrument_name="ml.tensor.gradients", name="each"),
        View(instrument_name="ml.tensor.gradients", name="everything", attribute_keys=set()),
        View(instrument_name="ml.tensor.weights", name="everything", attribute_keys=set()),
    )
    assert [buckets(point)[0] for point in recorded.points("each")] == [3, 3]
    assert [point["count"] for point in recorded.points("everything")] == ["1500"]
    assert not any(name.startswith("ml.tensor.") for name in recorded.metric_names)
    assert recorded.run.tensor_names(collection="gradients") == ["gradient/a", "gradient/b"]


class Untouchable:
    def __getattr__(self, name):
        raise AssertionError("the tensor was read")


def test_a_dropped_tensor_is_never_read(record, warnings_said):
    with (
        record(views=[View(instrument_name="ml.tensor.grad*", aggregation=DropAggregation())]) as recorded,
        otel_ml.step(),
    ):
        otel_ml.save_tensor("gradient/a", Untouchable())
        otel_ml.save_tensor("weight", A)
    assert not warnings_said()
    assert {point["ml.tensor.name"] for point in recorded.points("ml.reduction")} == {"weight"}
    assert recorded.run.tensor_names() == ["weight"]


def test_what_is_chosen_is_saved_raw_even_if_its_metric_is_dropped(record):
    recorded = recorded_with(
        record, View(instrument_name="*", aggregation=DropAggregation()), collections="gradients"
    )
    np.testing.assert_array_equal(recorded.run.tensor("gradient/b").value(0), B)
    assert not recorded.metric_names


def test_views_apply_to_durations_and_gauges_too(record):
    recorded = recorded_with(
        record,
        View(instrument_name="ml.step.duration", aggregation=ExplicitBucketHistogramAggregation([1e-9, 1e3])),
        View(instrument_name="ml.phase.duration", name="waiting", attribute_keys={"ml.mode"}),
        View(
            instrument_name="ml.phase.duration",
            name="total",
            attribute_keys=set(),
            aggregation=SumAggregation(),
        ),
        View(
            instrument_name="ml.step.duration",
            name="fine",
            aggregation=ExponentialBucketHistogramAggregation(),
        ),
        View(instrument_name="ml.loss", name="objective"),
        View(instrument_name="ml.tensor.weights", aggregation=ExplicitBucketHistogramAggregation([-1, 0])),
    )
    assert recorded.points("ml.step.duration")[-1]["bucketCounts"] == ["0", "1", "0"]
    assert (recorded.points("waiting")[-1]["count"], recorded.points("waiting")[-1]["explicitBounds"][0]) == (
        "2",
        1e-4,
    )
    assert recorded.points("total")[-1]["asDouble"] == pytest.approx(recorded.durations()[0])
    assert recorded.points("fine")[-1]["sum"] == pytest.approx(recorded.durations()[0])
    assert [point["asDouble"] for point in recorded.points("objective")] == [1]
    assert recorded.points("ml.tensor.weights")[0]["bucketCounts"] == [
        str((A > 1).sum()),
        str((A <= 1).sum()),
        "0",
    ]


def test_a_collection_without_histograms_keeps_its_reductions(record):
    recorded = recorded_with(record, collections=[Collection("gradients", save_histogram=False)])
    assert "ml.tensor.gradients" not in recorded.metric_names
    assert "gradients" in {point["ml.collection"] for point in recorded.points("ml.reduction")}
