"""Pauses in a PyTorch program that are no stalls. The test is the watchdog, and says how much time passes."""

import threading

import pytest
import torch

import otel_ml
from otel_ml.recording import active, stalls
from otel_ml.telemetry.stamps import now
from tests.faults.test_undecided import plain, train


class Flight(list):
    stalled = resumed = list.append


@pytest.fixture
def pause(record, monkeypatch):
    """`pause(seconds)` gives the notes of a watchdog that sees the program stand here for so long."""

    def watch(seconds, flight):
        watcher = stalls.Stalls(active.run, flight)
        watcher.least = 10
        for _ in range(seconds):
            watcher.look(1.0)

    def pause(seconds):
        active.run.recorder.flush()
        thread = threading.Thread(target=watch, args=(seconds, flight := Flight()))
        thread.start()
        thread.join()
        return flight

    monkeypatch.setattr(stalls, "now", lambda: now() + 10**12)
    monkeypatch.setattr(stalls, "USUAL_STEPS", 0)  # Which a loaded machine makes longer.
    with record(stall_timeout=0):
        yield pause


def test_a_phase_around_whole_steps_does_not_make_the_time_after_them_a_step(pause):
    with otel_ml.phase("experiment"):
        plain()
        assert not pause(300)


@pytest.mark.parametrize(("step", "stalled"), [(0, False), (20, True)])
def test_the_next_models_first_step_may_be_slow(pause, step, stalled):
    plain()
    model, notes = torch.nn.Linear(2, 1), []
    model.register_forward_pre_hook(lambda *_: notes.append(pause(300) if len(notes) == step else []))
    train(range(30), model)
    assert any(notes) == stalled


@pytest.mark.parametrize(("seconds", "stalled"), [(150, False), (300, True)])
def test_a_step_may_take_twice_as_long_as_the_last(pause, seconds, stalled):
    for number in range(2):
        with otel_ml.step(), otel_ml.phase("forward"):
            if number:
                assert bool(pause(seconds)) == stalled
            else:
                active.run.current().start -= 100 * 10**9
