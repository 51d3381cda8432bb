"""The time budget picks what is traced and summarised. Time is simulated here."""

import time

import numpy as np
import pytest

import otel_ml
from otel_ml.recording import api, budget, run
from otel_ml.recording.budget import Pace
from otel_ml.telemetry.spans import StepTracer


@pytest.fixture
def clock(monkeypatch):
    """Steps take the time that the test adds, and each piece of our own work takes 100 µs."""

    class Clock:
        at, spent = time.perf_counter_ns(), 0

        def cpu(self):
            self.spent += 100_000
            return self.spent

    clock = Clock()
    monkeypatch.setattr(run, "now", lambda: clock.at)
    monkeypatch.setattr(api, "now", lambda: clock.at)
    monkeypatch.setattr(time, "thread_time_ns", clock.cpu)
    finish = StepTracer.finish
    monkeypatch.setattr(StepTracer, "finish", lambda *arguments: (clock.cpu(), finish(*arguments)))
    monkeypatch.setattr(budget, "_run_queue_wait", lambda: 0)
    return clock


def loop(clock, count, seconds, special=lambda number: None):
    for number in otel_ml.steps(range(count)):
        clock.at += int(seconds * 1e9)
        otel_ml.save_tensor("w", np.ones(2))
        otel_ml.save_scalar("loss", 1.0)
        special(number)


def test_intervals_double_until_the_cost_fits():
    pace = Pace(base=100, share=0.01, grace=0, guess=1000)
    assert [pace.interval(step_time) for step_time in (1e6, 1000, 999, 500, 100)] == [
        100,
        100,
        200,
        200,
        1600,
    ]


def test_slow_steps_keep_full_detail(record, clock):
    with record() as recorded:
        loop(clock, 350, 10)
    assert recorded.traced() == list(range(350))
    assert recorded.run.tensor("w").steps() == [0, 2, 10, 100, 200, 300]


def test_fast_steps_are_thinned_but_all_counted_and_the_odd_ones_traced(record, clock):
    def special(number):
        if number == 15_001:
            clock.at += 10**9
        if number >= 17_001:
            otel_ml.save_scalar("loss", float("nan"))

    with record() as recorded:
        loop(clock, 30_000, 10e-6, special)
    traced = recorded.traced()
    assert traced[:20] == list(range(20)) and {15_001, 17_001} <= set(traced)
    assert len(traced) < 300 and len([n for n in traced if n > 17_000 and n % 2]) <= 20
    late = [number for number in recorded.run.tensor("w").steps() if number > 22_000]
    assert len(late) < 5 and all(number % 3200 == 0 for number in late)
    assert recorded.numbers("loss") == list(range(30_000))
    assert recorded.points("ml.step.duration")[-1]["count"] == "30000"
    assert recorded.points("ml.non_finite")[-1]["asInt"] == str(30_000 - 17_001)


def test_intervals_that_the_user_set_are_obeyed_exactly(record, clock):
    with record(save_interval=7, trace_interval=11) as recorded:
        loop(clock, 2000, 1e-6)
    assert recorded.traced() == list(range(0, 2000, 11))
    assert recorded.run.tensor("w").steps() == list(range(0, 2000, 7))


def test_what_is_saved_raw_is_not_thinned(record, clock):
    with record(include_regex="^w$") as recorded:
        loop(clock, 20_000, 1e-6)
    assert recorded.run.tensor("w").steps() == [0, 2, 10, *range(100, 20_000, 100)]
