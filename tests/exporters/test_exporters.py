import json
import math
import os
import random
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExportResult, PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult

from otel_ml.collections import Collection, ModeKeys
from otel_ml.store.run import open_run
from otel_ml.store.table import FAILED
from otel_ml.store.writer import RunWriter
from otel_ml.tensors import summarize
from otel_ml_exporters import CollectionMetricExporter, CollectionSpanExporter, _step_spans
from otel_ml_exporters._numbering import Numbering
from tests.exporters.points import RESOURCE, exponential, gauge, metrics_data
from tests.smdebug_oracle import run_in_smdebug

TRAIN, EVAL = {"ml.mode": "train"}, {"ml.mode": "eval"}
WEIGHTS = np.linspace(0, 3, 50)


def span(name, number, parent=None, start=0, end=10, **attributes):
    def context(span_id):
        return trace.SpanContext(1, span_id, False)

    return ReadableSpan(
        name,
        context(number),
        parent and context(parent),
        RESOURCE,
        attributes,
        start_time=start,
        end_time=end,
    )


def lines(folder, signal):
    files = sorted(folder.glob(f"otel/workers/*/{signal}-*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def listed(series):
    return [array.tolist() for array in series]


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    """Three train steps and an eval step, recorded with nothing but the SDK."""
    folder = tmp_path_factory.mktemp("stock") / "run"
    tracers = TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(CollectionSpanExporter(folder)))
    reader = PeriodicExportingMetricReader(CollectionMetricExporter(str(folder)), math.inf)
    views = [
        Collection("weights").view(),
        View(instrument_name="latency", aggregation=ExponentialBucketHistogramAggregation()),
    ]
    meters = MeterProvider([reader], views=views, shutdown_on_exit=False)
    tracer, meter = tracers.get_tracer("test"), meters.get_meter("test")
    number, loss, scalar, reduction = map(
        meter.create_gauge, ["ml.step.number", "ml.loss", "ml.scalar", "ml.reduction"]
    )
    weights, latency, explicit = map(meter.create_histogram, ["ml.tensor.weights", "latency", "explicit"])
    requests = meter.create_counter("requests")

    for step in range(3):
        with tracer.start_as_current_span("train step", attributes={"ml.step": step, "ml.loss": 3.0 - step}):
            tracer.start_span("forward").end()
        number.set(step, TRAIN)
        loss.set(3.0 - step, TRAIN)
        requests.add(2, {"route": "/a"})
        latency.record(0.5)
        explicit.record(0.5)
        for value in WEIGHTS + step:
            weights.record(value, {"ml.tensor.name": "fc.weight", **TRAIN})
        labels = {
            "ml.collection": "gradients",
            "ml.tensor.name": "gradient/fc",
            "ml.reduction.name": "abs_max",
        }
        reduction.set(0.25 * step, labels | TRAIN)
        if step == 2:
            number.set(0, EVAL)
            scalar.set(0.9, {"ml.scalar.name": "accuracy", **EVAL})
        meters.force_flush()
    tracers.shutdown()
    assert not open_run(folder).finished
    reader.shutdown()
    return folder


def test_both_exporters_fill_one_run(stock_run):
    run = open_run(stock_run)
    assert (run.finished, run.attempts(), run.workers()) == (True, [1], ["worker_0"])
    assert run.step_table().steps.tolist() == [0, 1, 2]
    assert list(run.step_table().phases) == ["forward"]
    assert len(lines(stock_run, "spans")) == 6
    assert "explicit" in json.dumps(lines(stock_run, "metrics")[0])


def test_gauges_and_sums_become_scalars_of_their_step(stock_run):
    run = open_run(stock_run)
    assert listed(run.scalars("loss")) == [[0, 1, 2], [3, 2, 1]]
    assert listed(run.scalars("accuracy", "eval")) == [[0], [0.9]]
    assert listed(run.scalars("requests{route=/a}")) == [[0, 1, 2], [2, 4, 6]]
    assert run.tensor_names(collection="losses") == ["scalar/loss"]


def test_histograms_become_each_steps_own_summary(stock_run):
    run = open_run(stock_run)
    assert run.summary_names(collection="weights") == ["fc.weight"]
    assert run.summary_names(collection="latency") == ["latency"]
    for step in range(3):
        ours, exact = run.tensor("fc.weight").summary(step, "train"), summarize(WEIGHTS + step)
        assert ours._replace(mean=0, std=0, l2=0) == exact._replace(mean=0, std=0, l2=0)
        assert ours.mean == pytest.approx(exact.mean)
        assert (ours.std, ours.l2) == pytest.approx((exact.std, exact.l2), rel=0.03)


def test_smdebug_reads_the_run(stock_run):
    code = """
        import json
        from smdebug import modes
        from smdebug.trials import create_trial
        trial = create_trial(".")
        print(json.dumps([
            trial.tensor_names(collection="gradients"),
            {step: value.item() for step, value in trial.tensor("scalar/loss").values(modes.TRAIN).items()},
            trial.tensor("gradient/fc").reduction_value(2, "max", modes.TRAIN, abs=True).item(),
            trial.tensor("fc.weight").reduction_value(1, "max", modes.TRAIN).item(),
            trial.tensor("scalar/accuracy").steps(modes.EVAL),
        ]))
    """
    answer = json.loads(run_in_smdebug(code, cwd=stock_run))
    assert answer == [["gradient/fc"], {"0": 3, "1": 2, "2": 1}, 0.5, 4, [0]]


def exported(folder, *batches):
    exporter = (
        CollectionSpanExporter(folder) if isinstance(batches[0], list) else CollectionMetricExporter(folder)
    )
    for batch in batches:
        assert exporter.export(batch).name == "SUCCESS"
    exporter.shutdown()
    return open_run(folder)


def test_one_export_may_hold_many_steps_told_apart_by_time(tmp_path):
    numbers = [gauge("ml.step.number", step, TRAIN, time) for step, time in ((7, 20), (5, 10))]
    losses = [gauge("ml.loss", loss, TRAIN, time) for loss, time in ((0.5, 10), (math.inf, 20))]
    run = exported(tmp_path, metrics_data(*losses, *numbers))
    assert listed(run.scalars("loss")) == [[5, 7], [0.5, math.inf]]
    assert run.steps() == [5, 7]


def test_without_a_step_number_each_export_is_a_global_step(tmp_path):
    def export(value):
        unusable = gauge("ml.step.number", -1)
        return metrics_data(unusable, gauge("ml.loss", value, TRAIN), gauge("ml.loss", -value, EVAL, time=2))

    run = exported(tmp_path, export(1), export(2))
    assert listed(run.scalars("loss", "global")) == [[0, 1], [1, 2]]
    assert listed(run.scalars("loss{ml.mode=eval}", "global")) == [[0, 1], [-1, -2]]


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_a_signed_histogram_takes_what_it_lacks_from_reductions_or_else_its_buckets(tmp_path, size):
    exact = summarize(np.linspace(-3, 1, 101) * size)
    fields = {
        key: getattr(exact, key) for key in ("count", "min", "max", "zero_count", "positive", "negative")
    }
    histograms = [exponential("ml.tensor.g", {"ml.tensor.name": name}, sum=None, **fields) for name in "ab"]
    mean = gauge("ml.reduction", exact.mean, {"ml.tensor.name": "a", "ml.reduction.name": "mean"})
    run = exported(tmp_path, metrics_data(*histograms, mean))
    assert run.tensor("a").summary(0).mean == exact.mean
    assert run.tensor("b").summary(0)[:6] == pytest.approx(exact[:6], rel=0.02, abs=0)


def test_phases_count_their_own_time_wherever_they_are_below_a_step(tmp_path):
    earlier = [
        span("forward", 3, parent=2, start=10, end=60),
        span("attention", 4, parent=3, start=20, end=40, **{"ml.phase": "attention"}),
        span("someone's span", 2, parent=1, start=5, end=70),
        span("forward", 9, parent=99),
    ]
    later = [
        span("eval step", 7, start=300, end=310, **{"ml.loss": "NaN"}),
        span("train step", 6, start=100, end=120),
        span("train step", 1, start=0, end=100),
        span("forward", 5, parent=1, start=80, end=85),
    ]
    later[1]._status = trace.Status(trace.StatusCode.ERROR)
    run = exported(tmp_path, earlier, later)
    table = run.step_table()
    assert listed([table.steps, table.durations, table.flags]) == [[0, 1], [100, 20], [0, FAILED]]
    assert {name: spent.tolist() for name, spent in table.phases.items()} == {
        "forward": [35, -1],
        "attention": [20, -1],
    }
    assert run.step_table("eval").global_steps.tolist() == [2]
    assert np.isnan(run.scalars("loss", "eval")[1]).tolist() == [True]


def test_spans_under_no_step_are_not_kept_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(_step_spans, "_MAX_WAITING", 10)
    strays = [span("query", number, parent=number + 100) for number in range(3, 20)]
    run = exported(tmp_path, [span("data", 2, parent=1)], strays, [span("train step", 1)])
    assert run.step_table().phases == {}


@given(st.lists(st.none() | st.tuples(st.sampled_from(ModeKeys), st.integers(0, 20))))
def test_global_steps_are_stable_distinct_and_ordered_within_a_mode(arrivals):
    numbering, seen, fresh = Numbering(), {}, []
    for arrival in arrivals:
        if arrival is None:
            fresh.append(numbering.fresh())
        else:
            number = numbering.global_step(*arrival)
            assert seen.setdefault(arrival, number) == number
    assert len({*seen.values(), *fresh}) == len(seen) + len(fresh)
    for mode in ModeKeys:
        numbers = [seen[mode, step] for step in range(21) if (mode, step) in seen]
        assert numbers == sorted(numbers)


def test_a_callers_writer_gets_only_lines_and_stays_open(tmp_path):
    writer = RunWriter(tmp_path, run_id="a", launch="a")
    spans, metrics = CollectionSpanExporter(_writer=writer), CollectionMetricExporter(_writer=writer)
    spans.export([span("train step", 1)])
    metrics.export(metrics_data(gauge("ml.loss", 1.0)))
    spans.shutdown()
    metrics.shutdown()
    run = open_run(tmp_path)
    assert (run.modes(), run.tensor_names(), run.finished) == ([], [], False)
    assert len(lines(tmp_path, "spans")) == len(lines(tmp_path, "metrics")) == 1
    writer.close()
    with pytest.raises(OSError, match="closed"):
        spans.export([span("a", 1)])


def test_an_exporter_with_nothing_to_say_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for exporter, nothing in ((CollectionSpanExporter(), []), (CollectionMetricExporter(), metrics_data())):
        exporter.export(nothing)
        assert exporter.force_flush()
        exporter.shutdown()
        exporter.shutdown()
    assert os.listdir() == []


@pytest.mark.parametrize("out_dir", ["file/below", "gs://bucket/run", 3])
def test_a_bad_folder_fails_each_export_with_one_warning(tmp_path, monkeypatch, caplog, out_dir):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    spans, metrics = CollectionSpanExporter(out_dir), CollectionMetricExporter(out_dir)
    assert spans.export([span("a", 1)]) is SpanExportResult.FAILURE
    assert metrics.export(metrics_data(gauge("a", 1))) is MetricExportResult.FAILURE
    spans.shutdown()
    metrics.shutdown()
    assert len(caplog.records) == 1
    assert os.listdir() == ["file"]


@pytest.mark.parametrize(("run_id", "usable"), [("mine", True), ("../out", False)])
def test_the_default_folder_is_named_after_the_run(tmp_path, monkeypatch, run_id, usable):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTEL_ML_RUN_ID", run_id)
    state = random.getstate()
    exporter = CollectionSpanExporter()
    exporter.export([span("a", 1)])
    exporter.shutdown()
    assert random.getstate() == state
    (folder,) = tmp_path.glob("*/*")
    assert (folder.parent.name, open_run(folder).run_id) == ("otel-ml-runs", folder.name)
    assert (folder.name == run_id) is usable


def test_ranks_share_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        run = exported(tmp_path, [span("train step", 1)])
        assert run.finished is (rank == "0")
    assert (run.attempts(), run.workers()) == ([1], ["worker_0", "worker_1"])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_chosen_by_variables_in_a_program_that_forks(tmp_path):
    code = """
        import os
        from opentelemetry import metrics, trace
        from opentelemetry.sdk._configuration import _OTelSDKConfigurator
        _OTelSDKConfigurator().configure()
        if os.fork() == 0:
            trace.get_tracer("child").start_span("predict step").end()
        else:
            os.wait()
            trace.get_tracer("parent").start_span("train step").end()
            metrics.get_meter("parent").create_counter("rows").add(5)
    """
    variables = {
        "OTEL_TRACES_EXPORTER": "otel_ml",
        "OTEL_METRICS_EXPORTER": "otel_ml",
        "OTEL_ML_OUT_DIR": "out",
    }
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    run = open_run(tmp_path / "out")
    parent, child = run.workers()
    assert (run.finished, run.attempts()) == (True, [1])
    assert len(run.step_table("train", parent).steps) == len(run.step_table("predict", child).steps) == 1
    assert run.scalars("rows", "global")[1].tolist() == [5]
