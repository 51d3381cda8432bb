"""Processes that have components and no step: each call is counted once, whoever starts or ends them."""

import json
import re
import sys
from pathlib import Path

import pytest

import otel_ml
from otel_ml.cli import main
from otel_ml.store import components
from tests.backends.servers import eventually
from tests.recorded import Recorded, python
from tests.s3_server import s3  # noqa: F401
from tests.service.servers import serving, uvicorn

WORKERS = """
    import multiprocessing, sys
    import otel_ml

    @otel_ml.component
    def predict():
        pass

    def serve(calls):
        for _ in range(calls):
            predict()

    if __name__ == "__main__":
        otel_ml.init(sys.argv[3] or None)
        serve(int(sys.argv[2]))
        context = multiprocessing.get_context(sys.argv[1])
        workers = [context.Process(target=serve, args=(calls,)) for calls in (10, 20)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
"""

APP = """
import fastapi, otel_ml

otel_ml.init()
app = fastapi.FastAPI()

@app.get("/predict")
@otel_ml.component
def predict(times: int = 1):
    return times
"""


@pytest.mark.parametrize("own_calls", [0, 5])
@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_workers_join_their_parents_run(tmp_path, start, own_calls):
    summary = python(WORKERS, tmp_path, start, str(own_calls), "run").stderr
    assert re.findall(r"predict +(\d+)", summary) == [str(30 + own_calls)] and "show run" in summary
    recorded = Recorded(tmp_path / "run")
    run = recorded.run
    assert run.attempts() == [1] and run.finished
    each = sorted(row.count for worker in run.workers() for row in components.read(run, worker))
    assert each == [own_calls] * bool(own_calls) + [10, 20]
    assert [row.count for row in components.read(run)] == [30 + own_calls]
    assert len({span["spanId"] for span in recorded.spans}) == len(recorded.spans) == 30 + own_calls
    assert len({span["resource"]["service.instance.id"] for span in recorded.spans}) == len(each)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_each_worker_has_a_series_of_its_own(backends, tmp_path, start):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": backends.http, "OTEL_SERVICE_NAME": start}
    python(WORKERS, tmp_path, start, "0", "", **variables, OTEL_RESOURCE_ATTRIBUTES="service.instance.id=pod")
    series = f'ml_component_duration_seconds_count{{job="{start}"}}'
    eventually(lambda: backends.prometheus.value(f"sum({series})") == 30)
    assert sorted(each["value"][1] for each in backends.prometheus.query(series)) == ["10", "20"]


def test_a_fork_during_another_threads_first_call(tmp_path):
    script = """
        import faulthandler, multiprocessing, sys, threading, time
        import otel_ml
        from otel_ml.store import fork_gate

        class SlowImport:
            def find_spec(self, name, *rest):
                if name.endswith("components.tracing") and not importing.is_set():
                    spec = next(filter(None, (each.find_spec(name, *rest) for each in sys.meta_path[1:])))
                    execute = spec.loader.exec_module
                    spec.loader.exec_module = lambda it: (importing.set(), time.sleep(0.5), execute(it))
                    return spec

        def child():
            faulthandler.dump_traceback_later(60, exit=True)
            stage()

        stage, importing = otel_ml.component("stage")(lambda: None), threading.Event()
        fork_gate._PATIENCE = 60
        otel_ml.init("run")
        sys.meta_path.insert(0, SlowImport())
        (first := threading.Thread(target=stage)).start()
        assert importing.wait(60)
        (worker := multiprocessing.get_context("fork").Process(target=child)).start()
        worker.join(), first.join()
    """
    assert "Traceback" not in python(script, tmp_path).stderr
    assert [row.count for row in components.read(Recorded(tmp_path / "run").run)] == [2]


def test_a_forked_worker_flushes_the_applications_providers(receiver, tmp_path):
    providers = """
    from opentelemetry import metrics, trace
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider, export
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    trace.set_tracer_provider(TracerProvider())
    trace.get_tracer_provider().add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    metrics.set_meter_provider(MeterProvider([export.PeriodicExportingMetricReader(OTLPMetricExporter())]))
    """
    python(providers + WORKERS, tmp_path, "fork", "0", "", OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint)
    assert len(receiver.spans) == 30
    assert {point["count"] for point in receiver.points("ml.component.duration")} == {"10", "20"}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_transform_in_a_loaders_workers(tmp_path, start):
    script = """
        import sys
        import torch
        import otel_ml

        @otel_ml.component
        class Transform:
            def __call__(self, value):
                return torch.tensor([float(value)])

        class Numbers(torch.utils.data.Dataset):
            transform = Transform()

            def __len__(self):
                return 12

            def __getitem__(self, index):
                return self.transform(index)

        if __name__ == "__main__":
            otel_ml.init("run")
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
            Numbers()[0]
            workers = {"num_workers": 2, "multiprocessing_context": sys.argv[1]}
            for batch in torch.utils.data.DataLoader(Numbers(), 2, **workers):
                model(batch).sum().backward()
                optimizer.step()
    """
    python(script, tmp_path, start)
    recorded = Recorded(tmp_path / "run")
    assert recorded.counts == {"train": 6} and recorded.run.attempts() == [1]
    assert [span["name"] for span in recorded.spans].count("Transform") == 13
    assert [row.count for row in components.read(recorded.run)] == [13]


@pytest.mark.parametrize("workers", [1, 2])
def test_uvicorn_leaves_every_request_in_one_run_when_it_is_terminated(tmp_path, capsys, workers):
    (tmp_path / "app.py").write_text(APP)
    with serving(uvicorn("app:app", workers), tmp_path, workers, OTEL_ML_OUT_DIR="run") as server:
        assert server.load(["/predict"] * 50) == [200] * 50
        eventually(lambda: list(tmp_path.glob("run/otel/workers/*/components-*.json")))  # While it serves.
        assert server.load(["/predict"] * 50) == [200] * 50
        assert server.get("/predict?times=3").json() == 3
    main(["show", str(tmp_path / "run"), "--json"])
    assert json.loads(capsys.readouterr().out)["components"]["predict"]["count"] == 101
    assert "otel-ml show run" in server.log


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_gunicorn_preloads_and_forks(tmp_path, request, place):
    (tmp_path / "app.py").write_text(APP + "predict()\n")
    location = request.getfixturevalue("s3").url if place == "s3" else tmp_path
    options = "--preload --workers 2 --timeout 240 --no-control-socket --bind 127.0.0.1:{}"
    arguments = ["-m", "gunicorn", "app:app", "-k", "uvicorn.workers.UvicornWorker", *options.split()]
    with serving(arguments, tmp_path, 2, OTEL_ML_OUT_DIR=f"{location}/run") as server:
        assert server.load(["/predict"] * 40) == [200] * 40
    run = otel_ml.open_run(f"{location}/run")
    assert [row.count for row in components.read(run)] == [41] and run.attempts() == [1] and run.finished


def test_a_services_folder_stays_under_its_cap_and_keeps_its_figures(record):
    stage = otel_ml.component("stage")(lambda: None)
    with record(trace_interval=1, max_folder_size="1MB") as recorded:
        for _ in range(6000):
            stage()
    assert sum(path.stat().st_size for path in recorded.folder.rglob("*") if path.is_file()) <= 2**20
    assert 0 < len(recorded.spans) < 6000
    assert [row.count for row in components.read(recorded.run)] == [6000]


def test_under_opentelemetrys_launcher(receiver, tmp_path):
    """Its providers get the spans and the metrics, and SIGTERM keeps them from flushing by themselves."""
    (tmp_path / "app.py").write_text(APP.replace("otel_ml.init()", ""))
    launcher = [Path(sys.executable).with_name("opentelemetry-instrument"), sys.executable]
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_LOGS_EXPORTER": "none",
    }
    with serving([*launcher, *uvicorn("app:app", 1)], tmp_path, 1, **variables) as server:
        assert server.load(["/predict"] * 50) == [200] * 50
    names = {span["spanId"]: span["name"] for span in receiver.spans}
    parents = [names[span["parentSpanId"]] for span in receiver.spans if span["name"] == "predict"]
    assert len(parents) == 50 and receiver.points("ml.component.duration")[-1]["count"] == "50"
