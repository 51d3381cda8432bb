import math
import pickle

import numpy as np
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View

from otel_ml.tensors import Buckets, merge, summarize
from tests.tensors.reference import buckets, check, sdk_index


def sdk_point(values, max_scale, max_size):
    reader = InMemoryMetricReader()
    view = View(instrument_name="h", aggregation=ExponentialBucketHistogramAggregation(max_size, max_scale))
    provider = MeterProvider([reader], views=[view], shutdown_on_exit=False)
    histogram = provider.get_meter("test").create_histogram("h")
    for value in values:
        histogram.record(value)
    return reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics[0].data.data_points[0]


@pytest.mark.parametrize(("max_scale", "max_size"), [(3, 160), (3, 20), (3, 2), (1, 160), (0, 7), (-2, 160)])
def test_fit_agrees_with_the_sdk(rng, max_scale, max_size):
    values = rng.lognormal(-2, 2, 500)
    point = sdk_point(values.tolist(), max_scale, max_size)
    fitted = summarize(values).fit(max_scale, max_size)
    assert fitted.scale == point.scale
    assert fitted.positive == Buckets(
        point.positive.offset, np.trim_zeros(list(point.positive.bucket_counts))
    )


def test_fit_minds_both_signs_and_never_raises_the_scale():
    assert summarize([1.0, -1e-300, -1e300]).fit(20, 2).scale == -10
    assert summarize([1.0]).fit(20, 160).scale == 3


@pytest.mark.parametrize("scale", [2, 0, -3, -10])
def test_downscale_is_exact(rng, scale):
    values = rng.lognormal(0, 30, 300).tolist()
    summary = summarize(-np.array(values))
    negative = buckets(values, lambda value: sdk_index(value) >> (3 - scale))
    assert summary.downscale(scale) == summary._replace(scale=scale, negative=negative)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("downscale", [4], "scale must be from -10 to 3"),
        ("downscale", [-11], "scale must be from -10 to 3"),
        ("fit", [3, 1], "max_size must be 2 or more"),
        ("quantile", [1.5], "q must be from 0 to 1"),
        ("quantile", [math.nan], "q must be from 0 to 1"),
    ],
)
def test_bad_arguments(method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(summarize([1.0]), method)(*arguments)


@pytest.mark.parametrize("factor", [1, 1e305, 1e-305])
def test_merge_is_the_summary_of_everything(rng, factor):
    parts = [
        rng.normal(5, 1, 300),
        rng.normal(-2, 3, 20),
        np.array([np.nan, np.inf]),
        np.zeros(4),
        np.ones(0),
    ]
    parts = [part * factor for part in parts]
    check(merge(map(summarize, parts)), np.concatenate(parts))


def test_merge_keeps_a_small_spread_and_a_constant(rng):
    parts = 1e6 + rng.standard_normal((50, 20)) / 100
    check(merge(map(summarize, parts)), parts, tolerance=1e-8)
    assert merge(summarize([0.1] * size) for size in (3, 7, 11)).std == 0


def test_merge_takes_the_lowest_scale(rng):
    first, second = rng.standard_normal((2, 100))
    merged = merge([summarize(first).downscale(1), summarize(second)])
    assert merged[9:] == summarize([first, second]).downscale(1)[9:]


def test_merge_of_nothing_is_empty():
    check(merge([]), [])


def test_quantiles_lie_within_a_bucket_of_the_truth(rng):
    values = rng.standard_normal(2000) * (rng.random(2000) < 0.8)
    summary, levels = summarize(values), np.linspace(0, 1, 101).tolist()
    estimates = [summary.quantile(q) for q in levels]
    assert estimates == pytest.approx(np.quantile(values, levels, method="inverted_cdf"), rel=0.091)
    assert estimates == sorted(estimates)
    assert (estimates[0], estimates[-1]) == (values.min(), values.max())


def test_quantiles_at_the_extremes():
    assert summarize([0.3] * 9).quantile(0.5) == 0.3
    assert summarize([1.7e308] * 9).downscale(-10).quantile(0.5) == 1.7e308
    assert all(math.isnan(summarize([]).quantile(q)) for q in (0, 0.5, 1))


@pytest.mark.parametrize("values", [[], [math.nan], [1, -2]])
def test_a_summary_equals_its_copy(values):
    summary = summarize(values)
    copy = pickle.loads(pickle.dumps(summary))
    copy = copy._replace(positive=Buckets(copy.positive.offset, list(copy.positive.bucket_counts)))
    assert copy == summary and len({copy, summary}) == 1
    assert summary != summarize([math.inf])


def test_repr_is_short():
    expected = "Summary(count=2, min=0, max=3, mean=1.5, std=1.5, zero_count=1, nan_count=1)"
    assert repr(summarize([0, 3, math.nan])) == expected
    assert repr(summarize([])) == "Summary(count=0)"
