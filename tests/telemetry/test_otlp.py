"""Spans and points leave through the stock OTLP exporters, and a bad backend does no harm."""

import os

import pytest

from tests.recorded import Recorded, python, warnings_in

SCRIPT = """
    import random, time
    import numpy as np
    import otel_ml

    random.seed(0)
    state = random.getstate()
    for number in otel_ml.steps(range(5)):
        with otel_ml.phase("forward"):
            otel_ml.save_scalar("loss", [1, float("nan"), 2, 3, 4][number])
            otel_ml.save_tensor("w", np.random.default_rng(0).standard_normal(100_000), "weights")
    otel_ml.shutdown()
    assert random.getstate() == state
"""


def send(tmp_path, receiver, **variables):
    return python(
        SCRIPT, tmp_path, OTEL_ML_ENABLED="true", OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint, **variables
    )


@pytest.mark.parametrize(("receiver", "protocol"), [("http", ""), ("grpc", "grpc")], indirect=["receiver"])
def test_everything_arrives(tmp_path, receiver, protocol):
    variables = {
        "OTEL_SERVICE_NAME": "trainer",
        "OTEL_RESOURCE_ATTRIBUTES": "team=vision",
        "OTEL_ML_RUN_ID": "r1",
    }
    result = send(tmp_path, receiver, OTEL_EXPORTER_OTLP_PROTOCOL=protocol, **variables)
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]  # An endpoint alone turns no files on.
    assert f"OTLP at {receiver.endpoint.removeprefix('http://')}" in result.stderr
    assert "  sent " in result.stderr and "  lost " not in result.stderr

    roots = [span for span in receiver.spans if span["name"] == "train step"]
    assert [span["ml.loss"] for span in roots] == [1, "NaN", 2, 3, 4]
    assert (
        roots[0]["resource"].items()
        >= {"service.name": "trainer", "team": "vision", "ml.run.id": "r1"}.items()
    )
    for root in roots:
        children = [span for span in receiver.spans if span.get("parentSpanId") == root["spanId"]]
        assert [(span["ml.phase"], span["traceId"]) for span in children] == [
            (name, root["traceId"]) for name in ("data", "forward")
        ]

    assert [point["asDouble"] for point in receiver.points("ml.loss")] == [1, "NaN", 2, 3, 4]
    assert receiver.points("ml.non_finite")[-1]["asInt"] == "1"
    assert receiver.points("ml.step.duration")[-1]["count"] == "5"
    numbers = {point["timeUnixNano"]: int(point["asInt"]) for point in receiver.points("ml.step.number")}
    snapshots = receiver.points("ml.tensor.weights")
    assert [numbers[point["timeUnixNano"]] for point in snapshots] == [0, 2]
    assert len({point["startTimeUnixNano"] for point in snapshots}) == 2
    negative, positive = (
        sum(map(int, snapshots[0][sign]["bucketCounts"])) for sign in ("negative", "positive")
    )
    assert negative + positive == int(snapshots[0]["count"]) == 100_000
    assert 49_000 < negative < 51_000 and "sum" not in snapshots[0]


def test_files_and_otlp_may_both_be_on(tmp_path, receiver):
    send(tmp_path, receiver, OTEL_ML_OUT_DIR="run", OTEL_METRICS_EXPORTER="none")
    assert len(Recorded(tmp_path / "run").spans) == len(receiver.spans) == 15
    assert not receiver.metrics


def test_the_standard_sampler_applies(tmp_path, receiver):
    send(tmp_path, receiver, OTEL_TRACES_SAMPLER="always_off")
    assert not receiver.traces and receiver.metrics


def test_the_standard_switch_turns_it_all_off(tmp_path, receiver):
    assert send(tmp_path, receiver, OTEL_SDK_DISABLED="true", OTEL_ML_OUT_DIR="run").stderr == ""
    assert not receiver.calls and not (tmp_path / "run").exists()


@pytest.mark.parametrize("trouble", ["refuses", "is busy", "hangs", "is down"])
def test_a_bad_backend_costs_one_warning_and_what_was_lost_is_told(tmp_path, receiver, trouble):
    receiver.status = {"refuses": 400, "is busy": 503}.get(trouble, 200)
    if trouble == "hangs":
        receiver.answering.clear()
    if trouble == "is down":
        receiver.stop()
    # The exporter would wait far longer than this test does, so exit must not depend on it.
    result = send(tmp_path, receiver, OTEL_ML_OUT_DIR="run", OTEL_EXPORTER_OTLP_TIMEOUT="99")
    assert result.stderr.count("cannot send") == 1
    assert " ".join(result.stderr.split()).count("not delivered") == 2  # Spans, and metric points.
    assert "nothing reached OTLP" in result.stderr and "  sent " not in result.stderr
    assert Recorded(tmp_path / "run").counts == {"train": 5}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_an_exporters_first_request(tmp_path):
    script = """
        import os, threading, otel_ml
        from otel_ml.store import fork_gate
        from otel_ml.telemetry.sending import answers, stock
        fork_gate._PATIENCE = 100
        setting_up, forking, lock = threading.Event(), threading.Event(), threading.Lock()

        def send(link, batch):
            with lock:
                setting_up.set()
                forking.wait()
                sum(range(3_000_000))
            return answers.Answer()

        stock.Link.send = send
        otel_ml.init()
        list(otel_ml.steps(range(1)))
        setting_up.wait()
        os.register_at_fork(before=forking.set)
        if not os.fork():
            os._exit(lock.locked())
        assert not os.wait()[1]
    """
    python(
        script, tmp_path, OTEL_TRACES_EXPORTER="console", OTEL_BSP_SCHEDULE_DELAY=50, PYTHONWARNINGS="ignore"
    )


@pytest.mark.parametrize("limit", ["SPAN_ATTRIBUTE_COUNT", "ATTRIBUTE_VALUE_LENGTH"])
def test_a_limit_that_is_no_count_costs_one_warning(tmp_path, receiver, limit):
    said, of_the_nan = warnings_in(send(tmp_path, receiver, **{f"OTEL_{limit}_LIMIT": "-1"}))
    assert f"OTEL_{limit}_LIMIT must be a whole number" in said and "loss" in of_the_nan
    assert [span["ml.step"] for span in receiver.spans if "ml.step" in span] == list(range(5))
