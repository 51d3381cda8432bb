"""Whatever a backend does, the results are the same, no step waits for it, and the folder fills the gap."""

import re
import threading

import pytest

from otel_ml.cli import main
from tests.faults.programs import STEPS, eventually, result_when_off, shown, training
from tests.otlp_server import Receiver
from tests.tools import free_ports

# The deadline for backends is a span of the program's own clock, so a loaded machine does not lengthen it.
TIMED_EXIT = """
from otel_ml.telemetry.destinations import Destinations
close = Destinations.close
def timed(self):
    began = time.monotonic()
    close(self)
    say("waited", time.monotonic() - began)
Destinations.close = timed
"""
EAGER = {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": 16, "OTEL_BSP_SCHEDULE_DELAY": 50}


def traced(receiver):
    return sorted({span["ml.step"] for span in receiver.spans if span["name"] == "train step"})


@pytest.mark.parametrize("fault", ["down", "hanging", 503, 403])
def test_a_backend_that_takes_nothing(start, receiver, capsys, fault):
    endpoint = f"http://127.0.0.1:{free_ports(1)[0]}" if fault == "down" else receiver.endpoint
    receiver.status = fault if isinstance(fault, int) else 500
    if fault == "hanging":
        receiver.answering.clear()
    code = training("'run', trace_interval=2", before=TIMED_EXIT)
    program = start(code, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_BSP_MAX_QUEUE_SIZE=256, **EAGER).finish()
    assert program.result == result_when_off()
    assert 1 <= len(program.warnings) <= 2
    assert float(program.said("waited")) < 10  # Each try of a request alone may take 10 s.

    spans, dropped = len(program.recorded.spans), program.notes("dropped")[-1].data
    assert dropped["traces"] == spans == 4 * STEPS // 2 and dropped["metrics"] > 0
    assert f"{spans:,} spans not delivered" in program.summary
    assert f"Dropped {spans:,} spans not delivered" in shown(program.folder, capsys)

    later = Receiver().serve_http()
    try:
        assert main(["replay", program.folder, "--endpoint", later.endpoint]) == 0
    finally:
        later.stop()
    assert traced(later) == list(range(0, STEPS, 2))


def test_every_step_is_done_before_a_slow_backend_has_answered_once(start, receiver):
    receiver.answering.clear()
    code = training("'run', trace_interval=50", end="pause('trained')")
    program = start(code, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint, **EAGER).until("trained")
    threading.Timer(0.3, receiver.answering.set).start()
    eventually(lambda: traced(receiver) == list(range(0, STEPS, 50)))
    program.go_on()
    assert program.finish().result == result_when_off()
    assert not program.notes("dropped")


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_backend_that_is_restarted_misses_nothing(start, protocol):
    (port,), receiver = free_ports(1), Receiver()
    serve = receiver.serve_grpc if protocol == "grpc" else receiver.serve_http
    serve(port)
    code = training(
        "'run', trace_interval=50", loading="if step in (200, 400): pause(f'at {step}')", end="pause('end')"
    )
    program = start(
        code, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint, OTEL_EXPORTER_OTLP_PROTOCOL=protocol, **EAGER
    )
    try:
        eventually(lambda: 150 in traced(receiver))
        receiver.stop()
        program.go_on()
        eventually(lambda: "cannot send" in program.stderr)
        serve(port)
        program.go_on()
        eventually(lambda: traced(receiver) == list(range(0, STEPS, 50)))
        program.go_on()
        assert program.finish().result == result_when_off()
    finally:
        receiver.stop()
    assert len(program.warnings) == 1 and "lost" not in program.summary


def test_thousands_of_tensors_meet_a_cap_on_series_and_on_requests(start, receiver, capsys):
    receiver.max_bytes = 200_000
    fault = "for number in range(5000 * (step == 0)): otel_ml.save_tensor(f't{number}', batch, 'weights')"
    code = training("'run', max_series=3000", steps=2, fault=fault)
    program = start(code, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint).finish()
    (warning,) = program.warnings
    assert "max_series" in warning.lower()
    points = receiver.points("ml.tensor.weights") + receiver.points("ml.reduction")
    assert 2500 < len({(p["ml.tensor.name"], p.get("ml.reduction.name")) for p in points}) <= 3000
    assert not any("ml.step" in point for point in points)
    assert len(program.recorded.run.summary_names(regex=r"^t\d")) == 5000
    assert re.search(r"Dropped [\d,]+ names over max_series", shown(program.folder, capsys))


@pytest.mark.parametrize("hours", [-5, 5])
def test_a_clock_that_jumps(start, receiver, hours):
    before = f"""
    jump, real = [0], time.time_ns
    time.time_ns = lambda: real() + jump[0]
    time.time = lambda: time.time_ns() / 1e9
    def jumps():
        jump[0] = {hours} * 3600 * 10**9
        time.sleep(0.3)
    """
    code = training(before=before, fault="if step == 300: jumps()")
    program = start(
        code, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint, OTEL_METRIC_EXPORT_INTERVAL=50
    ).finish()
    assert program.result == result_when_off() and not program.warnings
    table = program.recorded.run.step_table()
    assert (table.starts[1:] == table.starts[:-1] + table.durations[:-1]).all()
    assert table.durations.max() < 3600e9
    assert receiver.points("ml.step.number")[-1]["asInt"] == str(STEPS - 1)
    times = [int(point["timeUnixNano"]) for point in receiver.points("ml.step.duration")]
    assert times == sorted(times) and times[-1] - times[0] < 3600e9


def test_only_the_first_epochs_workers_wait_for_a_backend_that_hangs(start, receiver):
    end = """
    import multiprocessing
    from otel_ml.telemetry.sending.channels import PushChannel
    hurry = PushChannel.hurry
    def telling(self, deadline):
        say("allowed", multiprocessing.current_process().name, deadline - time.monotonic())
        hurry(self, deadline)
    PushChannel.hurry = telling
    for epoch in ("first", "second"):
        work = otel_ml.component("transform")(lambda: None)
        worker = multiprocessing.get_context("fork").Process(target=work, name=epoch)
        worker.start(), worker.join()
    """
    receiver.answering.clear()
    program = start(training(steps=0, end=end), OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint).finish()
    allowed = [float(line.split()[2]) for line in program.out if line.startswith("allowed second")]
    assert allowed and max(allowed) <= 0.25
