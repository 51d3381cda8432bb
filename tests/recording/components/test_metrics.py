"""The histograms, at each destination."""

import inspect
from urllib.request import urlopen

import numpy as np
import pytest
from opentelemetry import metrics
from opentelemetry.sdk.metrics import Histogram, MeterProvider, view
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from prometheus_client.parser import text_string_to_metric_families

import otel_ml
from otel_ml import component
from otel_ml.recording.components import Block, Component, ledger
from otel_ml.recording.components import record as record_call
from otel_ml.telemetry import private_histograms
from otel_ml.telemetry.instruments import DURATION_BOUNDS
from tests.tools import free_ports

TAKES_ADVICE = (
    "explicit_bucket_boundaries_advisory" in inspect.signature(metrics.Meter.create_histogram).parameters
)
BOUNDS = {
    ("ml.component.duration", "plain"): list(DURATION_BOUNDS),
    ("ml.component.duration", "own buckets"): [0.1, 1.0],
    ("ml.component.duration", "own name"): list(DURATION_BOUNDS),
    ("ner_latency", "own name"): [0.5],
}


def serve(calls=50):
    for _ in range(calls):
        with component("plain"), component("own buckets", buckets=[0.1, 1, float("inf")]):
            pass
        with component("own name", np.array([0.5]), histogram="ner_latency"):
            pass
        with Block(Component("no histogram", histogram=None)):
            pass


def took(name, *seconds):
    for each in seconds:
        record_call(Component(name), 0, round(each * 1e9), outer=None)


def collected(reader):
    scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {
        (metric.name, point.attributes.get("ml.component.name")): point
        for metric in (metric for scope in scopes for metric in scope.metrics)
        for point in metric.data.data_points
        if "ml.pipeline.name" in point.attributes
    }


def test_own_buckets_and_names_hold_over_otlp(receiver, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.endpoint)
    with otel_ml.init(quiet=True):
        serve()
    points = {
        (name, point["ml.component.name"]): point
        for name in ("ml.component.duration", "ner_latency")
        for point in receiver.points(name)
    }
    assert {key: point["explicitBounds"] for key, point in points.items()} == BOUNDS
    assert {point["count"] for point in points.values()} == {"50"}
    assert "no histogram" in {span["name"] for span in receiver.spans} and not list(tmp_path.iterdir())


def test_a_scrape_finds_every_call_so_far(monkeypatch):
    (port,) = free_ports(1)
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "prometheus")
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_HOST", "127.0.0.1")
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_PORT", str(port))
    with otel_ml.init(quiet=True):
        for total in (50, 100):
            serve()
            page = urlopen(f"http://127.0.0.1:{port}/metrics", timeout=60).read().decode()
            families = {each.name: each.samples for each in text_string_to_metric_families(page)}
            ours = families["ml_component_duration_seconds"]
            assert [each.value for each in ours if each.name.endswith("_count")] == [total] * 3
    own = [each.labels.get("le") for each in ours if each.labels["ml_component_name"] == "own buckets"]
    assert own == ["0.1", "1.0", "+Inf", None, None] and "ner_latency_seconds" in families


def test_the_applications_reader_finds_every_call_so_far(application):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])
    for _ in range(2):  # The second run shares the first's instruments.
        with application.init(meter_provider=provider):
            serve()
            points = collected(reader)
        latest = {key: point.count for key, point in points.items()}
        assert latest == dict.fromkeys(BOUNDS, 50)
    if TAKES_ADVICE:
        assert {key: list(point.explicit_bounds) for key, point in points.items()} == BOUNDS


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"attribute_keys": {"ml.pipeline.name"}},
        {"aggregation": view.ExplicitBucketHistogramAggregation([0.01, 0.5])},
        {"aggregation": view.ExponentialBucketHistogramAggregation()},
    ],
)
def test_a_batch_counts_under_the_applications_views_and_readers(application, monkeypatch, at_once, options):
    assert private_histograms.works()
    monkeypatch.setattr(private_histograms, "works", lambda: at_once)
    readers = [InMemoryMetricReader(), InMemoryMetricReader({Histogram: AggregationTemporality.DELTA})]
    provider = MeterProvider(readers, views=[view.View(instrument_name="ml.component.duration", **options)])
    seconds = np.arange(1, 1001) / 1000
    with application.init(meter_provider=provider):
        for turn in (1, 2):
            took("stage", *seconds)
            (total,), (delta,) = (collected(reader).values() for reader in readers)
            assert (total.count, delta.count, delta.min, delta.max) == (1000 * turn, 1000, 0.001, 1)
            assert delta.sum == pytest.approx(seconds.sum())
    if getattr(delta, "explicit_bounds", ()) == (0.01, 0.5):
        assert list(delta.bucket_counts) == [10, 490, 500]


def test_our_views_rename_and_keep_a_components_buckets(record):
    with record(views=[view.View(instrument_name="ml.component.duration", name="latency")]) as recorded:
        serve(1)
    bounds = {point["ml.component.name"]: point["explicitBounds"] for point in recorded.points("latency")}
    assert (bounds["own buckets"], bounds["plain"]) == ([0.1, 1.0], list(DURATION_BOUNDS))


def test_default_buckets_tell_fast_from_slow(record):
    with record() as recorded:
        took("stage", *[200e-6] * 90, *[0.02] * 8, 90, 90)
    duration = otel_ml.stats()["stage"]["duration"]
    assert [duration[key] for key in ("p50", "p95", "p99")] == pytest.approx([200e-6, 0.02, 90], rel=0.09)
    point = recorded.points("ml.component.duration")[-1]
    buckets = zip(point["explicitBounds"], map(int, point["bucketCounts"]), strict=False)
    assert {bound: count for bound, count in buckets if count} == {200e-6: 90, 0.02: 8, 100: 2}


def test_names_built_per_request_fold_into_one_series(record, warnings_said):
    with record(trace_interval=10**6) as recorded:
        for user in range(3000):
            with component("known"):
                pass
            with component(f"user {user}"):
                pass
    counts = {name: each["count"] for name, each in otel_ml.stats().items()}
    assert (len(counts), sum(counts.values()), counts["known"]) == (ledger.MAX_SERIES + 1, 6000, 3000)
    assert {point["ml.component.name"] for point in recorded.points("ml.component.duration")} == set(counts)
    (warning,) = warnings_said()
    assert "'user 499' and later ones count as 'overflow'" in warning
    with record(), component("user 2999"):
        pass
    assert list(otel_ml.stats()) == ["user 2999"]


def test_error_types_made_at_run_time_are_capped(record):
    with record() as recorded:
        for number in range(50):
            with pytest.raises(ValueError), component("stage"):
                raise type(f"Error{number}", (ValueError,), {})()
    counts = {point["error.type"]: point["count"] for point in recorded.points("ml.component.duration")}
    assert (len(counts), counts["_OTHER"]) == (21, "30")
