"""Which calls get spans, and where those hang."""

import random
import time
from contextlib import suppress

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import sampling

import otel_ml
from otel_ml import component
from otel_ml.recording.components import tracing
from tests.recorded import python


@component
def stage(action=None):
    if action is not None:
        action()


@component
def pipeline(action=None):
    with component("first"):
        pass
    with suppress(KeyError):
        stage(action)


def sampled_out():
    flags = trace.TraceFlags(trace.TraceFlags.DEFAULT)
    return trace.use_span(trace.NonRecordingSpan(trace.SpanContext(7, 7, is_remote=True, trace_flags=flags)))


@pytest.fixture
def no_rate(monkeypatch):
    """After its first calls, a pipeline has spent its share for good."""
    monkeypatch.setattr(tracing, "_SPAN_TIME", 10**15)
    monkeypatch.setattr(tracing, "BURST", 0)


def test_every_call_counts_though_few_are_traced(record):
    state, started = random.getstate(), time.monotonic()
    with record() as recorded:
        for _ in range(20_000):
            pipeline()
    allowed = 3 * (20 + 10) + tracing.BURST + tracing.SPANS_PER_SECOND * (time.monotonic() - started + 1)
    assert 3 * 20 < len(recorded.spans) <= allowed
    points = recorded.points("ml.component.duration")[-3:]
    assert [point["count"] for point in points] == ["20000"] * 3
    ids = {span["spanId"] for span in recorded.spans}
    assert all(span["parentSpanId"] in ids for span in recorded.spans if span["name"] != "pipeline")
    assert all(exemplar["spanId"] in ids for point in points for exemplar in point.get("exemplars", ()))
    assert random.getstate() == state


def test_an_interval_is_obeyed_exactly(record):
    with record(trace_interval=7) as recorded:
        for _ in range(70):
            pipeline()
    assert len(recorded.spans) == 30


@pytest.mark.parametrize("action", [lambda: time.sleep(0.2), lambda: {}["key"]], ids=["slow", "failed"])
def test_a_call_that_was_not_picked_is_traced_afterwards_with_its_stages(application, no_rate, action):
    with application.init():
        for _ in range(100):
            pipeline()
        application.exporter.clear()
        pipeline(action)
    assert application.parents("") == {"pipeline": None, "first": "pipeline", "stage": "pipeline"}
    (span,) = application.named("stage")
    assert span.attributes.get("error.type") == "KeyError" or span.end_time - span.start_time >= 0.2e9


def test_inside_a_request_its_sampling_decides(application, no_rate):
    with application.init():
        for _ in range(100):
            with application.tracer.start_as_current_span("request"):
                pipeline()
            with sampled_out():
                pipeline(lambda: {}["key"])
                pipeline()
    assert len(application.named("pipeline")) == len(application.named("stage")) == 100
    assert application.parents("pipeline", "stage") == {"pipeline": "request", "stage": "pipeline"}
    assert (otel_ml.stats()["stage"]["count"], otel_ml.stats()["stage"]["errors"]) == (300, 100)


def test_a_request_that_is_sampled_out_takes_the_fast_path(application, monkeypatch):
    with application.init():
        pipeline()
        application.exporter.clear()
        monkeypatch.delattr(tracing.Tracing, "enter")
        for _ in range(3):
            with sampled_out() as request:
                pipeline(lambda request=request: {request: 0}[trace.get_current_span()])
    assert not application.named("")
    assert (otel_ml.stats()["stage"]["count"], otel_ml.stats()["stage"]["errors"]) == (4, 0)


def test_the_applications_sampler_applies_to_pipelines(application):
    application.tracers.sampler = sampling.ALWAYS_OFF
    with application.init():
        pipeline(lambda: {}["key"])
    assert not application.named("") and otel_ml.stats()["stage"]["errors"] == 1


def test_the_applications_spans_nest_under_every_call(application, no_rate):
    def query():
        with application.tracer.start_as_current_span("query"), component("rank"):
            pass

    with application.init():
        for _ in range(100):
            pipeline()
        application.exporter.clear()
        pipeline(query)
        assert not trace.get_current_span().get_span_context().is_valid
    assert application.parents("") == {
        "pipeline": None,
        "first": "pipeline",
        "stage": "pipeline",
        "query": "stage",
        "rank": "query",
    }
    assert otel_ml.stats()["rank"]["pipeline"] == "pipeline"


@pytest.mark.parametrize("around", ["a job's span", "a component"])
def test_a_trace_stays_small_enough_to_open(application, monkeypatch, around):
    monkeypatch.setattr(tracing, "MAX_SPANS", 30)
    outer = component("job") if around == "a component" else application.tracer.start_as_current_span("job")
    with application.init(), outer:
        for _ in range(500):
            pipeline()
    assert len(application.named("")) == 31 and otel_ml.stats()["stage"]["count"] == 500


def test_the_folder_gets_the_spans_that_the_application_gets(application, record):
    with record(tracer_provider=application.tracers) as recorded:
        pipeline()
    assert {span["spanId"] for span in recorded.spans} == {
        f"{s.context.span_id:016x}" for s in application.named("")
    }


def test_a_predict_step_is_traced_just_when_its_component_is(record):
    def predict():
        with otel_ml.step("predict"):
            pass

    with record(trace_interval=3) as recorded:
        predict()
        for _ in range(9):
            stage(predict)
    stages = {span["spanId"] for span in recorded.spans if span["name"] == "stage"}
    steps = {span["ml.step"]: span.get("parentSpanId") for span in recorded.spans if "ml.step" in span}
    assert not steps.pop(0) and list(steps) == [1, 4, 7] and set(steps.values()) == stages
    assert recorded.counts == {"predict": 10}


@pytest.mark.parametrize("when", ["before", "after", "after a call"])
def test_a_global_provider_is_used_whenever_it_is_set(tmp_path, when):
    script = """
        import sys
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))

        def at(moment):
            if sys.argv[1] == moment:
                trace.set_tracer_provider(provider)

        at("before")
        import otel_ml

        stage = otel_ml.component("stage")(lambda: None)
        otel_ml.init(quiet=True)
        at("after")
        stage()
        at("after a call")
        exporter.clear()
        with provider.get_tracer("app").start_as_current_span("request"):
            stage()
        otel_ml.shutdown()
        provider.get_tracer("app").start_span("later").end()
        inner, request, later = exporter.get_finished_spans()
        assert trace.get_tracer_provider() is provider and inner.parent.span_id == request.context.span_id
    """
    assert not python(script, tmp_path, when).stderr
