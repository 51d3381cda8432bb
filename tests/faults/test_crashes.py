"""A program that ends on an exception, runs out of memory, or is killed."""

import signal
import sys

import pytest

from otel_ml.recording.last_steps import KEPT
from otel_ml.store.notes import Note
from tests.faults.programs import eventually, shown, training
from tests.store.samples import new_writer

FAILS = "if step == 500: raise ValueError('a secret input')"


@pytest.mark.parametrize(("part", "phase"), [("fault", "forward"), ("loading", "data"), ("between", "other")])
def test_an_uncaught_exception_is_placed_and_the_last_steps_are_traced(start, capsys, part, phase):
    program = start(training("'run', trace_interval=1000", **{part: FAILS})).finish(1)
    recorded, (note,) = program.recorded, program.notes("failure")
    assert (note.mode, note.step, note.data["phase"], note.data["cause"]) == (
        "train",
        500,
        phase,
        "exception",
    )
    assert note.data["where"].startswith("script.py:") and note.data["message"] == "a secret input"
    assert recorded.run.finished and recorded.counts == {"train": 501}
    assert recorded.traced() == [0, *range(501 - KEPT, 501)]

    failed = {span["name"]: span for span in recorded.spans if span.get("error.type") == "ValueError"}
    assert set(failed) == {"train step", "failure", phase} - {"other"}
    assert len({span["traceId"] for span in failed.values()}) == 1
    assert "secret" not in str(recorded.spans)

    place = "train step 500" if phase == "other" else f"{phase} of train step 500"
    assert f"ValueError in {place}, at script.py" in program.summary
    assert f"How it ended ValueError in {place}, at script.py" in shown(program.folder, capsys)
    assert shown(program.folder, capsys, "--json")["failures"][0]["step"] == 500


def test_an_error_between_the_phases_of_a_summarised_step_marks_it(start):
    program = start(training(between="if step == 10: raise ValueError")).finish(1)
    assert program.recorded.run.step_table().flags.tolist() == [0] * 10 + [1]


def test_the_innermost_phase_that_failed_is_named_and_not_the_last_one_opened(start):
    fault = "if step == 5:\n    with otel_ml.phase('inner'): pass\n    raise KeyError"
    assert start(training(fault=fault)).finish(1).notes("failure")[0].data["phase"] == "forward"


def test_an_error_after_the_loop_is_blamed_on_no_step(start):
    program = start(training(between="if step == 50: break", end="1 / 0")).finish(1)
    (note,) = program.notes("failure")
    assert (note.step, note.data["phase"], note.data["error"]) == (None, None, "ZeroDivisionError")
    assert not program.recorded.run.step_table().flags.any()


def test_an_error_that_is_raised_from_a_steps_error_is_placed_in_that_step(start):
    before = """
    def wrapping(function):
        try:
            function()
        except ValueError as error:
            raise RuntimeError("the trial failed") from error
    """
    code = training(before=before, fault="if step == 50: raise ValueError")
    (note,) = start(code.replace("\ntrain()", "\nwrapping(train)")).finish(1).notes("failure")
    assert (note.data["error"], note.step, note.data["phase"]) == ("RuntimeError", 50, "forward")


def test_a_clean_end_and_an_exit_status_are_no_failure(start):
    program = start(training(steps=5, end="sys.exit(3)")).finish(3)
    assert not program.notes("failure") and "ended" not in program.summary


def test_a_failure_is_saved_while_another_thread_keeps_the_process_alive(start):
    program = start(training(after="threading.Thread(target=sys.stdin.readline).start()", fault=FAILS))
    eventually(lambda: program.notes("failure"))
    program.go_on()
    assert len(program.finish(1).notes("failure")) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_memory_that_really_runs_out(start):
    fault = """
    if step == 500:
        import psutil, resource
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 50_000_000,) * 2)
        while True:
            hoard.append(bytearray(20_000))
    """
    program = start(training(before="hoard = []", fault=fault)).finish(1)
    (note,) = program.notes("failure")
    assert (note.step, note.data["phase"], note.data["cause"]) == (500, "forward", "memory")
    assert program.recorded.counts == {"train": 501} and "out of memory" in program.summary


def test_after_sigkill_the_steps_and_the_memory_are_there(start, capsys):
    program = start(training(loading="if step == 500: pause('stuck')")).until("stuck")
    eventually(lambda: program.notes("memory") and program.recorded.counts == {"train": 500})
    program.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    assert program.recorded.numbers("loss") == list(range(500))
    memory = program.notes("memory")[-1].data
    assert 10e6 < memory["resident"] < memory["limit"]
    assert "stopped abruptly" in shown(program.folder, capsys)


def test_show_suspects_the_kernel_when_memory_was_nearly_full_and_copes_with_odd_notes(tmp_path, capsys):
    writer = new_writer(tmp_path)
    odd = {"seconds": "many", "where": "\x1b[2J", "files": [], "traces": float("nan")}
    writer.append_notes([Note(kind, None, None, 0, odd) for kind in ("stall", "dropped")])
    writer.append_notes([Note("memory", None, None, 0, {"resident": 97e8, "limit": 1e10})])
    text = shown(tmp_path, capsys)
    assert "9.70 GB resident, 97% of its limit" in text and "\x1b" not in text
    assert "dropped" not in shown(tmp_path, capsys, "--json")
