"""What a run sends is what Jaeger and Prometheus then answer."""

import math
import os

import numpy as np
import pytest
from opentelemetry.sdk import metrics

from tests.backends.servers import eventually
from tests.recorded import warnings_in

SCRIPT = """
    import time
    import numpy as np
    import otel_ml

    for number in otel_ml.steps(range(18)):
        with otel_ml.phase("forward"):
            time.sleep(0.4 if number == 11 else 0)
            otel_ml.save_scalar("loss", float("nan") if number == 7 else 1 / (number + 1))
            otel_ml.save_scalar("batch_size", 4)
            otel_ml.save_scalar("tokens", 100)
            values = np.random.default_rng(0).standard_normal(100_000)
            otel_ml.save_tensor("w", np.append(values, [np.nan, np.inf]), "weights")
        with otel_ml.phase("backward"):
            pass
"""


def route(backends, name):
    direct = {"_METRICS_ENDPOINT": f"{backends.prometheus.endpoint}/v1/metrics"}
    return {
        "collector by http": (backends.http, {"_COMPRESSION": "gzip"}),
        "collector by grpc": (backends.grpc, {"_PROTOCOL": "grpc", "_COMPRESSION": "none"}),
        "straight by http": (backends.jaeger.http, direct),
        "straight by grpc": (backends.jaeger.grpc, {"_TRACES_PROTOCOL": "grpc", **direct}),
    }[name]


@pytest.mark.parametrize(
    "way", ["collector by http", "collector by grpc", "straight by http", "straight by grpc"]
)
def test_a_run_is_read_back(backends, train, run_id, way):
    endpoint, variables = route(backends, way)
    result = train(SCRIPT, endpoint, **variables)
    assert ["non_finite" in each for each in warnings_in(result)] == [True]
    jaeger, prometheus, run = backends.jaeger, backends.prometheus, f'ml_run_id="{run_id}"'

    (spans,) = eventually(lambda: jaeger.find(run_id, '{"ml.step": "7"}'))
    assert [span["operationName"] for span in spans] == ["train step", "data", "forward", "backward"]
    assert {span["references"][0]["spanID"] for span in spans[1:]} == {spans[0]["spanID"]}
    assert spans[0]["ml.loss"] == "NaN" and jaeger.trace(spans[0]["traceID"]) == spans
    assert len(jaeger.find(run_id)) == 18

    eventually(lambda: prometheus.value(f"ml_step_duration_seconds_count{{{run}}}") == 18)
    assert prometheus.value(f'ml_phase_duration_seconds_count{{{run}, ml_phase="forward"}}') == 18
    assert prometheus.value(f"ml_samples_total{{{run}}}") == 72
    assert prometheus.value(f"ml_tokens_total{{{run}}}") == 1800
    assert prometheus.value(f'increase(ml_non_finite_total{{{run}, ml_scalar_name="loss"}}[5m])') >= 1
    assert prometheus.value(f'ml_non_finite_total{{{run}, ml_tensor_name="w"}}') == 2 * 3
    losses = [value for _, value in prometheus.curve(f"ml_loss{{{run}}}")]
    np.testing.assert_array_equal(losses, [math.nan if n == 7 else 1 / (n + 1) for n in range(18)])
    values = np.random.default_rng(0).standard_normal(100_000)
    for q in (0.01, 0.25, 0.6, 0.99):
        found = prometheus.value(f"histogram_quantile({q}, ml_tensor_weights{{{run}}})")
        assert 2**-0.125 < found / np.quantile(values, q) < 2**0.125
    assert prometheus.value(f"process_memory_usage_bytes{{{run}}}") > 10e6
    assert prometheus.query(f"target_info{{job='{run_id}'}}")

    if hasattr(metrics, "Exemplar"):
        buckets = prometheus.api("query_exemplars", query=f"ml_step_duration_seconds_bucket{{{run}}}")
        exemplars = [each for bucket in buckets for each in bucket["exemplars"]]
        slowest = max(exemplars, key=lambda each: float(each["value"]))
        root = jaeger.trace(slowest["labels"]["trace_id"])[0]
        assert root["spanID"] == slowest["labels"]["span_id"]
        assert root["duration"] / 1e6 == pytest.approx(float(slowest["value"]), abs=1e-5)
        assert root["duration"] >= 400_000


def test_a_plain_prometheus_loses_no_point_of_fast_steps_and_late_metrics(plain_prometheus, train, run_id):
    script = """
        import time, otel_ml
        for number in otel_ml.steps(range(600)):
            otel_ml.save_scalar("loss", number)
            otel_ml.save_scalar(f"late {number // 100}", 1)
            time.sleep(0.12 * (number % 100 == 0))
            if number % 150 == 0:
                with otel_ml.step("eval"):
                    otel_ml.save_scalar("loss", -number)
    """
    quick = {"OTEL_METRIC_EXPORT_INTERVAL": 50, "OTEL_ML_TRACE_INTERVAL": 1}
    result = train(script, plain_prometheus.endpoint, OTEL_TRACES_EXPORTER="none", **quick)
    assert not warnings_in(result) and "  lost " not in result.stderr
    run = f'ml_run_id="{run_id}", ml_mode="train"'
    losses, numbers = (plain_prometheus.curve(f"{name}{{{run}}}") for name in ("ml_loss", "ml_step_number"))
    assert losses == numbers and [value for _, value in losses] == list(range(600))
    assert plain_prometheus.value(f"ml_step_duration_seconds_count{{{run}}}") == 600
    assert len(plain_prometheus.query(f"ml_scalar{{{run}}}")) == 6


def test_steps_far_faster_than_a_millisecond_are_thinned_and_still_counted(plain_prometheus, train, run_id):
    script = """
        import otel_ml
        for number in otel_ml.steps(range(8000)):
            otel_ml.save_scalar("loss", 8000 - number)
    """
    result = train(script, plain_prometheus.endpoint, OTEL_TRACES_EXPORTER="none", OTEL_ML_TRACE_INTERVAL=1)
    assert not warnings_in(result)
    assert len(plain_prometheus.curve(f'ml_loss{{ml_run_id="{run_id}"}}')) >= 1000
    assert plain_prometheus.value(f'ml_step_duration_seconds_count{{ml_run_id="{run_id}"}}') == 8000


def test_each_snapshot_stands_alone_whatever_temporality_is_preferred(plain_prometheus, train, run_id):
    script = """
        import numpy as np, otel_ml
        for median in otel_ml.steps([-2, 1, 1, 3]):
            otel_ml.save_tensor("w", np.linspace(median - 0.5, median + 0.5, 1001), "weights")
    """
    variables = {"_METRICS_TEMPORALITY_PREFERENCE": "delta", "OTEL_ML_SAVE_INTERVAL": 1}
    train(script, plain_prometheus.endpoint, OTEL_TRACES_EXPORTER="none", **variables)
    run = f'{{ml_run_id="{run_id}"}}'
    times = [at for at, _ in plain_prometheus.curve(f"ml_step_number{run}")]
    medians = [plain_prometheus.value(f"histogram_quantile(0.5, ml_tensor_weights{run})", at) for at in times]
    assert medians == pytest.approx([-2, 1, 1, 3], rel=0.05)


def test_odd_tensors_and_views_lose_no_request(plain_prometheus, train, run_id):
    script = """
        import numpy as np, otel_ml
        from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
        tiny = View(instrument_name="ml.tensor.coarse", aggregation=ExponentialBucketHistogramAggregation(2))
        otel_ml.init(views=[tiny])
        with otel_ml.step():
            otel_ml.save_tensor("wide", np.array([1e-300, -1, 0, 1e300]), "coarse")
            otel_ml.save_tensor("huge", np.full(3, 1.7e308), "odd")
            otel_ml.save_tensor("nan", np.full(3, np.nan), "odd")
            otel_ml.save_tensor("empty", np.zeros(0), "odd")
            otel_ml.save_tensor('quo"te\\n', np.ones(2), "a/b")
            otel_ml.save_tensor("other", np.ones(2), "a.b")
    """
    result = train(script, plain_prometheus.endpoint, OTEL_TRACES_EXPORTER="none")
    assert [each for each in warnings_in(result) if "NaN" not in each] == [
        "otel-ml: in Prometheus, ml.tensor.a/b and ml.tensor.a.b are both ml_tensor_a_b"
    ]
    found = plain_prometheus.query(f'{{__name__=~"ml_tensor_.*", ml_run_id="{run_id}"}}')
    counts = {each["metric"]["ml_tensor_name"]: each["histogram"][1]["count"] for each in found}
    assert counts.items() >= {"wide": "4", "huge": "3", 'quo"te\n': "2", "other": "2"}.items()


def test_ranks_share_a_trace_and_keep_their_own_series(backends, train, run_id):
    job = {"WORLD_SIZE": 2, "OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=pod"}
    for rank in range(2):
        train(SCRIPT.replace("0.4", "0"), backends.http, RANK=rank, **job)
    counts = f'ml_step_duration_seconds_count{{ml_run_id="{run_id}"}}'
    eventually(lambda: backends.prometheus.value(f"sum({counts})") == 36)
    assert len({each["metric"]["instance"] for each in backends.prometheus.query(counts)}) == 2
    merged = f'histogram_count(sum(ml_tensor_weights{{ml_run_id="{run_id}"}}))'
    assert backends.prometheus.value(merged) == 200_000
    (spans,) = eventually(
        lambda: [t for t in backends.jaeger.find(run_id, '{"ml.step": "3"}') if len(t) == 8]
    )
    assert [span["ml.rank"] for span in spans if span["operationName"] == "train step"] == [0, 1]


def test_more_than_grpc_takes_at_once_arrives_whole(backends, train, run_id):
    script = """
        import numpy as np, otel_ml
        with otel_ml.step():
            for number in range(1200):
                otel_ml.save_tensor(f"{number:04}" + "é" * 900, np.ones(2), "big")
    """
    assert not warnings_in(train(script, backends.grpc, _PROTOCOL="grpc"))
    eventually(lambda: backends.prometheus.value(f'count(ml_reduction{{ml_run_id="{run_id}"}})') == 6000)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("way", ["collector by http", "collector by grpc"])
def test_a_forked_child_sends_only_its_own_steps(backends, train, run_id, way):
    script = """
        import multiprocessing, time, otel_ml

        def work(count):
            for _ in otel_ml.steps(range(count)):
                time.sleep(0.03)

        work(7)
        for count in (3, 0, 0, 0):
            child = multiprocessing.get_context("fork").Process(target=work, args=(count,))
            child.start()
            child.join(60)
            assert child.exitcode == 0
            work(1)
    """
    endpoint, variables = route(backends, way)
    result = train(script, endpoint, OTEL_METRIC_EXPORT_INTERVAL=50, PYTHONWARNINGS="ignore", **variables)
    assert result.stderr.startswith("otel-ml: no failed step"), result.stderr
    query = f'ml_step_duration_seconds_count{{ml_run_id="{run_id}"}}'
    eventually(lambda: sorted(int(each["value"][1]) for each in backends.prometheus.query(query)) == [3, 11])
