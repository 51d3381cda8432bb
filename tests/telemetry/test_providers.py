"""The application's own providers are used, and are left as they were."""

import random

import numpy as np
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import View
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_ml
from tests.recorded import python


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
