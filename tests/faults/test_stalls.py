"""A stall is reported while it lasts, and nothing else is taken for one."""

import signal
import time

import pytest

from tests.faults.programs import eventually, shown, training

QUICK = {"OTEL_ML_STALL_TIMEOUT": 0.3}


def stalled(program, step):
    """A loaded machine can stall other steps too."""
    return [note for note in program.notes("stall") if note.step == step]


@pytest.mark.parametrize(("part", "phase"), [("loading", "data"), ("fault", "forward"), ("between", "other")])
def test_a_stall_is_told_at_once_and_survives_sigkill(start, receiver, capsys, part, phase):
    code = training(**{part: "if step == 500: pause('stuck')"})
    program = start(code, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint, **QUICK).until("stuck")
    span = eventually(lambda: [s for s in receiver.spans if s["name"] == "stall" and s["ml.step"] == 500])[0]
    eventually(lambda: stalled(program, 500) and 499 in program.recorded.traced())
    program.signal(signal.SIGKILL).finish(-signal.SIGKILL)

    note = stalled(program, 500)[-1].data
    assert (note["state"], note["phase"], note["waiting"]) == ("stalled", phase, False)
    assert note["where"].endswith("in pause") and note["stack"][0].endswith("in <module>")
    assert (span["ml.incident.phase"], span["ml.rank"]) == (phase, 0) and "in pause" in span[
        "code.stacktrace"
    ]
    assert "rank 0 is stalled" in program.stderr and f"\n    {note['where']}" in program.stderr
    assert program.recorded.counts == {"train": 500}
    assert "train step 500, at script.py" in shown(program.folder, capsys)


def test_the_heartbeat_names_the_phase_after_a_hundred_thousand_small_traces(start, receiver):
    code = """
    import sys, otel_ml
    otel_ml.init()
    def load():
        yield from range(100_000)
        sys.stdin.readline()
    for _ in otel_ml.steps(load()):
        pass
    """
    program = start(
        code, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint, OTEL_METRIC_EXPORT_INTERVAL=200, **QUICK
    )
    eventually(
        lambda: [p for p in receiver.points("ml.step.age") if p["ml.phase"] == "data" and p["asDouble"] > 1]
    )
    program.go_on()
    program.finish()
    roots = [span for span in receiver.spans if span["name"] == "train step"]
    assert len({span["traceId"] for span in roots}) == len(roots) < 2000
    assert len({span["ml.run.id"] for span in roots}) == 1


def test_a_stall_between_steps_that_ends(start):
    code = """
    import sys, otel_ml
    otel_ml.init("run")
    for step in range(20):
        if step == 19:
            sys.stdin.readline()
        with otel_ml.step():
            pass
    """
    program = start(code, **QUICK)
    eventually(lambda: stalled(program, 19))
    program.go_on()
    assert stalled(program.finish(), 19)[-1].data["state"] == "resumed"
    assert "then it went on" in program.summary


def test_a_step_that_fails_after_its_stall_did_not_go_on(start):
    program = start(training(fault="if step == 500: pause('stuck'); raise TimeoutError"), **QUICK)
    eventually(lambda: stalled(program, 500))
    program.go_on()
    assert stalled(program.finish(1), 500)[-1].data["state"] == "stalled"


INNOCENT = """
import code, sys, time, otel_ml
otel_ml.init("run")
LONG = 1.3

def evaluate():
    time.sleep(LONG)

def loop():
    for step in otel_ml.steps(range(20)):
        with otel_ml.phase("forward"):
            time.sleep(LONG if step == 0 else 0)
        if step == 5:
            evaluate()
        if step == 7:
            with otel_ml.phase("forward"):
                exec(compile("time.sleep(LONG)", "/site-packages/torch/_dynamo/convert_frame.py", "exec"))
        if step == 10:
            with otel_ml.phase("checkpoint"):
                time.sleep(LONG)

def requests():
    yield from range(5)
    time.sleep(LONG)

loop()
for _ in range(2):
    time.sleep(LONG / 2)
for request in otel_ml.steps(requests(), "predict"):
    pass
for number in range(5):
    with otel_ml.step("predict"):
        pass
    time.sleep(LONG if number == 4 else 0)

batches = otel_ml.steps(range(9))
next(batches)
code.interact(banner="", exitmsg="", readfunc=lambda prompt: time.sleep(LONG) or sys.exit())
"""


def test_a_first_step_a_compile_an_evaluation_an_idle_server_and_a_prompt_are_no_stalls(start):
    program = start(INNOCENT, OTEL_ML_STALL_TIMEOUT=0.5).finish()
    assert not program.notes("stall") and "stalled" not in program.stderr


def test_work_outside_any_phase_excuses_a_pause_but_not_for_ever(start):
    program = start(training(between="while step == 500: pass"), OTEL_ML_STALL_TIMEOUT=0.6)
    assert eventually(lambda: stalled(program, 500))[0].data["seconds"] >= 6 * 0.6


def test_a_process_that_was_suspended_was_not_stalled(start):
    program = start(training(fault="if step == 500: pause('ready')"), OTEL_ML_STALL_TIMEOUT=3).until("ready")
    program.signal(signal.SIGSTOP)
    time.sleep(3.5)
    program.go_on()
    assert not program.signal(signal.SIGCONT).finish().notes("stall")
