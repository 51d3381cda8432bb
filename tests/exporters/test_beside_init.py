"""The stand-alone exporters and `init` in one process."""

import math

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import otel_ml
from otel_ml_exporters import CollectionMetricExporter, CollectionSpanExporter
from tests.recorded import Recorded, python, spans_in
from tests.s3_server import s3  # noqa: F401


class Application:
    def __init__(self, folder):
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(BatchSpanProcessor(CollectionSpanExporter(folder)))
        self.reader = PeriodicExportingMetricReader(CollectionMetricExporter(folder), math.inf)
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)

    def init(self, *folder, **settings):
        return otel_ml.init(*folder, tracer_provider=self.tracers, meter_provider=self.meters, **settings)

    def say(self, name):
        self.tracers.get_tracer("application").start_span(name).end()
        self.meters.get_meter("application").create_gauge(name.replace(" ", ".")).set(1)
        self.tracers.force_flush()
        self.meters.force_flush()

    def close(self):
        self.tracers.shutdown()
        self.meters.force_flush()
        self.reader.shutdown()


def train(count):
    for _ in range(count):
        with otel_ml.step():
            otel_ml.save_scalar("loss", 1.0)


def span_names(run):
    return sorted(span["name"] for span in spans_in(run.otlp("spans")))


@pytest.mark.parametrize("run_id", [None, "mine"])
@pytest.mark.parametrize("early", [None, "before init", "before the first step"])
def test_they_make_one_attempt_and_write_nothing_twice(tmp_path, early, run_id):
    application = Application(tmp_path)
    if early == "before init":
        application.say("early")
    with application.init(tmp_path, run_id=run_id) as session:
        if early == "before the first step":
            application.say("early")
        train(3)
    assert otel_ml.open_run(tmp_path).finished
    application.say("late")
    application.close()
    recorded = Recorded(tmp_path)
    assert (recorded.run.attempts(), recorded.run.run_id) == ([1], run_id or session.run_id)
    assert span_names(recorded.run) == ["early"] * bool(early) + ["late"] + ["train step"] * 3
    assert (recorded.counts, len(recorded.points("ml.loss"))) == ({"train": 3}, 3)
    assert recorded.points("late") and recorded.run.tensor("scalar/loss").steps("train")[0] == 0


def test_exporters_made_during_the_run_join_it(tmp_path):
    with otel_ml.init(tmp_path, run_id="mine"):
        train(1)
        application = Application(tmp_path)
    application.say("train step")
    application.close()
    recorded = Recorded(tmp_path)
    assert (recorded.run.attempts(), recorded.counts, len(recorded.spans)) == ([1], {"train": 1}, 2)


def test_a_later_init_is_a_new_attempt(tmp_path):
    application = Application(tmp_path)
    for count in (1, 2):
        with application.init(tmp_path):
            train(count)
    application.close()
    runs = [otel_ml.open_run(tmp_path, attempt) for attempt in otel_ml.open_run(tmp_path).attempts()]
    assert [(run.finished, len(span_names(run))) for run in runs] == [(True, 1), (True, 2)]


def test_a_recorder_with_no_folder_is_filed_by_the_exporters_under_its_id(tmp_path):
    application = Application(tmp_path)
    with application.init(run_id="mine"):
        train(3)
    application.close()
    assert (Recorded(tmp_path).run.run_id, Recorded(tmp_path).counts) == ("mine", {"train": 3})


@pytest.mark.parametrize(
    ("first", "run_id"), [("", None), ("force_flush()", None), ("force_flush()", "mine")]
)
def test_with_no_folder_given_there_is_one(tmp_path, first, run_id):
    script = f"""
        import otel_ml
        from opentelemetry import trace
        from opentelemetry.sdk._configuration import _OTelSDKConfigurator
        _OTelSDKConfigurator().configure()
        trace.get_tracer("application").start_span("boot").end()
        trace.get_tracer_provider().{first or "resource"}
        print(otel_ml.init(run_id={run_id!r}).run_id)
        with otel_ml.step():
            pass
    """
    variables = {"OTEL_TRACES_EXPORTER": "otel_ml", "OTEL_METRICS_EXPORTER": "otel_ml"}
    printed = python(script, tmp_path, OTEL_LOGS_EXPORTER="none", **variables).stdout.strip()
    (folder,) = (tmp_path / "otel-ml-runs").iterdir()
    run = otel_ml.open_run(folder)
    assert (run.attempts(), run.run_id, span_names(run)) == ([1], printed, ["boot", "train step"])


def test_on_s3_the_run_is_whole_at_shutdown_and_later_lines_are_added(s3, capsys):  # noqa: F811
    application = Application(s3.url)
    application.say("early")
    with application.init(s3.url, run_id="mine"):
        train(2)
    run = otel_ml.open_run(s3.url)
    assert (run.finished, run.run_id, len(run.step_table().steps)) == (True, "mine", 2)
    assert f"saved  in {s3.url}" in capsys.readouterr().err
    application.say("late")
    application.close()
    run = otel_ml.open_run(s3.url)
    assert (run.attempts(), span_names(run)) == ([1], ["early", "late", "train step", "train step"])
