"""The application's own providers are used, and are left as they were."""

import asyncio
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import DropAggregation, View
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_ml
from tests.recorded import flat, points_in, python


def test_given_providers_get_spans_and_metrics_and_stay_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spans, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    with tracers.get_tracer("application").start_as_current_span("request") as request:
        state = random.getstate()
        with otel_ml.init(tracer_provider=tracers, meter_provider=MeterProvider([reader]), quiet=True):
            for mode in ("train", "predict"):
                with otel_ml.step(mode), otel_ml.phase("forward"):
                    otel_ml.save_scalar("loss", 0.5)
                    otel_ml.save_tensor("w", np.array([-3.0, 4.0]))
        assert random.getstate() == state

    by_name = {span.name: span for span in spans.get_finished_spans()}
    assert "request" in by_name  # It ended after we did.
    assert by_name["train step"].parent is None
    assert [link.context for link in by_name["train step"].links] == [request.context]
    assert by_name["predict step"].parent == request.context
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    assert [point.count for point in points["ml.step.duration"]] == [1, 1]
    assert {point.value for point in points["ml.loss"]} == {0.5}
    assert {point.attributes["ml.reduction.name"]: point.value for point in points["ml.reduction"]}["l2"] == 5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("variables", [{}, {"OTEL_ML_ENABLED": "true"}])
def test_a_global_provider_set_after_import_is_used_until_exit(tmp_path, variables):
    script = """
        import otel_ml
        otel_ml.init()
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
        provider = TracerProvider()
        exporter = ConsoleSpanExporter(formatter=lambda span: span.name + ";")
        provider.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        assert trace.get_tracer_provider() is provider
        for _ in otel_ml.steps(range(2)):
            pass
    """
    assert python(script, tmp_path, **variables).stdout == "data;train step;" * 2


def test_equally_seeded_runs_share_no_ids(record):
    ids = []
    for _ in range(2):
        random.seed(0)
        with record(run_id="same") as recorded:
            list(otel_ml.steps(range(3)))
        ids.append({span[key] for span in recorded.spans for key in ("traceId", "spanId")})
    assert len(ids[0]) == 3 + 6 and ids[0].isdisjoint(ids[1])


@pytest.mark.parametrize("key", ["tracer_provider", "meter_provider", "views", "instrument"])
def test_a_wrong_object_is_refused_by_its_key(key):
    with pytest.raises(otel_ml.SettingError, match=f"{key} must be"):
        otel_ml.init(**{key: "yes"})


@pytest.mark.parametrize("own", [True, False])
def test_views_beside_the_applications_meter_provider_cost_a_warning(record, warnings_said, own):
    with record(views=[View(instrument_name="ml.loss")], meter_provider=MeterProvider() if own else None):
        list(otel_ml.steps(range(3)))
    assert ["give the Views to that provider" in warning for warning in warnings_said()] == [True] * own


def test_the_applications_spans_nest_under_steps_that_are_picked_in_advance(application):
    tracer = application.tracer

    def batches():
        for number in range(4):
            with tracer.start_as_current_span(f"read {number}"):
                pass
            yield number
        tracer.start_span("the last read").end()

    with application.init(trace_interval=2), tracer.start_as_current_span("job") as job:
        for number in otel_ml.steps(batches()):
            with otel_ml.phase("forward"), tracer.start_as_current_span(f"work {number}"):
                otel_ml.save_scalar("loss", number)
        assert trace.get_current_span() is job
    assert application.parents("read", "work", "the last") == {
        **{
            f"{name} {n}": "job" if n % 2 else f"train step {n}"
            for name in ("read", "work")
            for n in range(4)
        },
        "the last read": "other -1",
    }
    steps = application.named("train step")
    assert [(span.attributes["ml.loss"], span.links[0].context) for span in steps] == [
        (number, job.context) for number in (0, 2)
    ]
    assert [span.parent for span in application.named("forward")] == [span.context for span in steps]


def test_a_predict_step_nests_both_ways_and_follows_its_requests_sampling(application):
    tracer = application.tracer
    unsampled = trace.NonRecordingSpan(trace.SpanContext(1, 2, True, trace.TraceFlags(0)))

    async def serve(name, context=None):
        with tracer.start_as_current_span(f"request {name}", context), otel_ml.step("predict"):
            await asyncio.sleep(0)
            tracer.start_span(f"lookup {name}").end()

    async def main():
        await asyncio.gather(serve("a"), serve("b"), serve("c", trace.set_span_in_context(unsampled)))

    with application.init():
        asyncio.run(main())
    assert application.parents("lookup", "predict") == {
        "lookup a": "predict step 0",
        "lookup b": "predict step 1",
        "predict step 0": "request a",
        "predict step 1": "request b",
    }


def test_a_provider_that_is_flushed_or_shut_down_first_still_gets_everything(application):
    fields = dict(vars(application.tracers))
    with application.init():
        list(otel_ml.steps(range(3)))
        application.tracers.force_flush()
        assert len(application.named("train step")) == 3
        list(otel_ml.steps(range(2)))
        application.tracers.shutdown()
    assert len(application.named("train step")) == 5 and vars(application.tracers).keys() == fields.keys()


def test_tensors_go_by_otlp_under_the_applications_views(application, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.endpoint)
    monkeypatch.setenv("OTEL_METRICS_EXEMPLAR_FILTER", "always_on")
    views = [
        View(instrument_name="ml.tensor.weights", name="parameters"),
        View(instrument_name="ml.tensor.gradients", aggregation=DropAggregation()),
        View(instrument_name="ml.loss", name="objective"),
    ]
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], Resource({"service.name": "theirs"}), views=views)
    state = random.getstate()
    with application.init(meter_provider=meters):
        for _ in otel_ml.steps(range(3)):
            otel_ml.save_scalar("loss", 1)
            for collection in ("weights", "gradients"):
                otel_ml.save_tensor(collection, np.array([-3.0, 4.0]), collection)
    assert random.getstate() == state
    assert {point["metric"] for point in points_in(receiver.metrics)} == {
        "parameters"
    } and not receiver.traces
    assert flat(receiver.metrics[0]["resourceMetrics"][0]["resource"])["service.name"] == "theirs"
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    assert {"objective", "process.memory.usage", "ml.step.age"} <= points.keys()
    assert {point.attributes["ml.collection"] for point in points["ml.reduction"]} == {"weights"}
    if hasattr(duration := points["ml.step.duration"][0], "exemplars"):
        steps = {span.context.span_id for span in application.named("train step")}
        assert set() < {each.span_id for each in duration.exemplars} <= steps


def test_a_provider_that_is_set_in_the_middle_of_a_run_takes_over(tmp_path, receiver):
    script = """
        import otel_ml
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
        from otel_ml.recording import active
        list(otel_ml.steps(range(2)))
        otel_ml.get_collections()
        provider = TracerProvider()
        exporter = ConsoleSpanExporter(formatter=lambda span: span.name + ";")
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        active.run.recorder.tick()
        list(otel_ml.steps(range(3)))
    """
    result = python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint)
    assert (len(receiver.spans), result.stdout) == (4, "data;train step;" * 3)


def test_opentelemetry_instrument_starts_it_with_the_distributions_providers(tmp_path, receiver):
    (tmp_path / "train.py").write_text(
        "import numpy, otel_ml, opentelemetry.trace\n"
        "for _ in otel_ml.steps(range(3)):\n"
        "    opentelemetry.trace.get_tracer('application').start_span('theirs').end()\n"
        "    otel_ml.save_tensor('w', numpy.array([-1.0, 2.0]), 'weights')\n"
    )
    variables = {"ENDPOINT": receiver.endpoint, "PROTOCOL": "http/protobuf"}
    environment = {**os.environ, **{f"OTEL_EXPORTER_OTLP_{key}": value for key, value in variables.items()}}
    command = [Path(sys.executable).with_name("opentelemetry-instrument"), sys.executable, "train.py"]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    steps = [span["spanId"] for span in receiver.spans if span["name"] == "train step"]
    assert [span["parentSpanId"] for span in receiver.spans if span["name"] == "theirs"] == steps
    assert [point["count"] for point in receiver.points("ml.step.duration")] == ["3"] and len(steps) == 3
    assert [point["count"] for point in receiver.points("ml.tensor.weights")] == ["2", "2"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_that_flushes_the_provider_gives_it_only_its_own_steps(tmp_path):
    script = """
        import os, otel_ml
        from tests.application import Application
        application = Application()
        application.init()
        list(otel_ml.steps(range(3)))
        if not os.fork():
            list(otel_ml.steps(range(1), "eval"))
            application.tracers.force_flush()
            os._exit([span.name for span in application.named("train", "eval")] != ["eval step"])
        assert not os.wait()[1]
    """
    python(script, tmp_path, PYTHONWARNINGS="ignore")
