import json
import time

import numpy as np
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

import otel_ml
from otel_ml.store import layout, table
from otel_ml_exporters import CollectionMetricExporter
from tests.backends import servers
from tests.backends.servers import eventually
from tests.recorded import ROOT, Recorded, python
from tests.store.samples import block
from tests.tools import free_ports

SMDEBUG_RUNS = sorted(path for path in (ROOT / "tests/data/smdebug/runs").iterdir() if path.is_dir())
YESTERDAY = """
    import time
    real = time.time_ns
    time.time_ns = lambda: real() - 86_400 * 10**9
    import numpy as np, otel_ml
    otel_ml.init("run", quiet=True)
    for number in otel_ml.steps(range(18)):
        with otel_ml.phase("forward"):
            otel_ml.save_scalar("loss", float("inf") if number == 3 else number)
            otel_ml.save_tensor("w", np.linspace(-3, 1, 1001), "weights")
"""


@pytest.fixture
def stored(tmp_path, run_id):
    python(YESTERDAY, tmp_path, OTEL_ML_RUN_ID=run_id, OTEL_SERVICE_NAME=run_id)
    return Recorded(tmp_path / "run")


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_yesterdays_run_arrives_with_its_own_times(backends, cli, stored, run_id, monkeypatch, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc" if protocol == "grpc" else "")
    for _ in range(2):  # A second time changes nothing.
        status, out, err = cli("replay", stored.folder, "--endpoint", getattr(backends, protocol))
        assert status == 0 and "Sent 54 spans" in out and not err
    steps = stored.run.step_table()
    (spans,) = eventually(lambda: backends.jaeger.find(run_id, '{"ml.step": "3"}'))
    assert [span["operationName"] for span in spans] == ["train step", "data", "forward"]
    assert (spans[0]["startTime"], spans[0]["ml.loss"]) == (steps.starts[3] // 1000, "Infinity")

    run, then = f'{{ml_run_id="{run_id}"}}', steps.starts[-1] / 1e9 + 30
    eventually(lambda: backends.prometheus.value(f"ml_step_duration_seconds_count{run}", then) == 18)
    times, losses = zip(*backends.prometheus.curve(f"ml_loss{run}", "2d"), strict=True)
    assert list(losses) == stored.values("loss")
    assert times == pytest.approx((steps.starts + steps.durations) / 1e9, abs=0.02, rel=0)
    median = backends.prometheus.value(f"histogram_quantile(0.5, ml_tensor_weights{run})", then)
    assert median == pytest.approx(-1, rel=0.09)


def test_a_server_that_takes_nothing_so_old_is_named(plain_prometheus, cli, stored, train, warnings_said):
    train("import otel_ml; list(otel_ml.steps([1]))", plain_prometheus.endpoint, OTEL_TRACES_EXPORTER="none")
    assert cli("replay", stored.folder, "--endpoint", plain_prometheus.endpoint).status == 2
    assert "out_of_order_time_window" in warnings_said()[-1]


def test_jaeger_alone_is_enough(backends, cli, stored, warnings_said):
    status, out, _ = cli("replay", stored.folder, "--endpoint", backends.jaeger.http)
    assert (status, len(out.splitlines()), len(warnings_said())) == (0, 1, 1)


def test_smdebugs_runs_arrive(cli, tmp_path):
    config = "storage: {tsdb: {out_of_order_time_window: 30y, retention: {time: 30y}}}"
    with servers.prometheus(tmp_path, config) as prometheus:
        for folder in SMDEBUG_RUNS:
            assert cli("replay", folder, "--endpoint", prometheus.endpoint).status == 0
            run = otel_ml.open_run(folder)
            mine = f'ml_run_id="{run.run_id}", ml_rank="0", ml_mode="train"'
            curve = prometheus.curve(f"ml_loss{{{mine}}}", "30y")
            assert [value for _, value in curve] == run.scalars("loss")[1].tolist()
            numbers = prometheus.curve(f"ml_step_number{{{mine}}}", "30y")
            assert numbers and numbers[-1][0] < time.time() - 60
            mode = "train" if run.modes() else "global"
            for name in run.summary_names(collection="weights", mode=mode)[:1]:
                step = run.tensor(name).summary_steps(mode)[-1]
                at = next(at for at, number in numbers if number == step)
                most = f'ml_reduction{{{mine}, ml_tensor_name="{name}", ml_reduction_name="max"}}'
                assert prometheus.value(most, at) == run.tensor(name).value(step, mode).max()


def test_the_deltas_of_a_stand_alone_exporter_add_up(plain_prometheus, cli, tmp_path):
    reader = PeriodicExportingMetricReader(CollectionMetricExporter(tmp_path / "run"), 1e7)
    provider = MeterProvider([reader])
    histogram = provider.get_meter("application").create_histogram("replayed.latency")
    for value in (1, 20, 300):
        histogram.record(value)
        provider.force_flush()
    provider.shutdown()
    assert cli("replay", tmp_path / "run", "--endpoint", plain_prometheus.endpoint).status == 0
    eventually(lambda: plain_prometheus.value("replayed_latency_sum") == 321)
    assert plain_prometheus.value('replayed_latency_bucket{le="25"}') == 2


def test_a_damaged_line_costs_only_itself(receiver, cli, stored, warnings_said):
    (path,) = stored.folder.glob("otel/**/spans*.jsonl")
    good = path.read_text()
    document = json.loads(good.splitlines()[0])
    document["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["startTimeUnixNano"] = "-1"
    path.write_text(f'{json.dumps(document)}\n[]\n{{"resourceSpans": [1]}}\n{good}')
    assert cli("replay", stored.folder, "--endpoint", receiver.endpoint).status == 0
    assert len(receiver.spans) == 54 and "damaged" in warnings_said()[0]
    sent = [np.float64(point["asDouble"]) for point in receiver.points("ml.loss")]
    assert sent == stored.values("loss")


@pytest.mark.parametrize("has_spans", [True, False])
def test_the_steps_that_a_killed_process_held_are_sent_too(receiver, cli, stored, has_spans):
    held = block([17, 18, 19])
    held.scalars["loss"][1][-1] = np.nan
    (stored.folder / layout.undecided_file("worker_0")).write_bytes(table.encode(held))
    for path in () if has_spans else stored.folder.glob("otel/**/spans*.jsonl"):
        path.unlink()
    for _ in range(2):
        assert cli("replay", stored.folder, "--endpoint", receiver.endpoint).status == 0
    once, again = np.array_split(receiver.spans, 2)
    assert list(once) == list(again) and len(once) == 54 * has_spans + 2
    assert [span["name"] for span in once[-2:]] == ["train step"] * 2
    assert [(span["ml.step"], span["ml.loss"]) for span in once[-2:]] == [
        (18, 1 / 19),
        (19, "NaN"),
    ]


def test_bad_input_exits_2(cli, stored, warnings_said):
    status, _, err = cli("replay", stored.folder)
    assert status == 2 and "--endpoint" in err
    assert cli("replay", "missing", "--endpoint", "http://127.0.0.1:1").status == 2
    assert "must start with http" in cli("replay", stored.folder, "--endpoint", "nowhere").err
    status, out, err = cli("replay", stored.folder, "--endpoint", f"http://127.0.0.1:{free_ports(1)[0]}")
    assert (status, out) == (2, "") and "nothing was delivered" in err
    assert ["Check the port" in each for each in warnings_said()] == [True]


def test_a_limit_that_the_sdk_cannot_be_imported_with_is_no_obstacle(receiver, stored, tmp_path):
    code = "from otel_ml.cli import main; raise SystemExit(main())"
    arguments = "replay", str(stored.folder), "--endpoint", receiver.endpoint
    python(code, tmp_path, *arguments, OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT="many")
    assert receiver.spans
