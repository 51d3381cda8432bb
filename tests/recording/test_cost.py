"""What otel-ml says that it cost. The clocks are made up, so that nothing here is timed."""

import itertools
import re
import threading
import time

import pytest

import otel_ml
from otel_ml import _cost
from otel_ml._threads import Background
from tests.recorded import Recorded


@pytest.fixture
def spend(monkeypatch):
    """Moves both clocks on, and returns what has been counted so far."""
    clock, before = threading.local(), _cost._spent
    for name in ("now", "thread_time_ns"):
        monkeypatch.setattr(_cost, name, lambda: getattr(clock, "time", 1))

    def move(nanoseconds=0):
        clock.time = getattr(clock, "time", 1) + nanoseconds
        return _cost._spent - before

    return move


def test_work_inside_measured_work_counts_once(spend):
    with _cost.measured():
        spend(100)
        with _cost.measured():
            spend(20)
        _cost.add(100)
    spend(5000)
    _cost.add(3)
    assert spend() == 123


def test_a_thread_of_ours_counts_whole(spend):
    thread = Background("ours", _cost.measured()(spend), 70)
    thread.start()
    thread.join()
    assert spend() == 70


def test_a_timed_hook_stands_for_the_untimed_without_the_programs_own_call(spend):
    for sampled in itertools.islice(iter(_cost.is_sampled, None), _cost._PERIOD):
        stopwatch = sampled and _cost.Stopwatch(spend)
        spend(4)
        (stopwatch or spend)(10**9)
        spend(6)
        if stopwatch:
            stopwatch.stop()
    assert spend() == 10 * _cost._PERIOD


@pytest.mark.parametrize(("own", "batch"), [(10**7, 0), (0, 1000)], ids=["interrupted", "with a batch"])
def test_an_unusual_call_stands_for_no_other(spend, own, batch):
    stopwatch = _cost.Stopwatch()
    spend(own)
    with _cost.measured():
        spend(batch)
    stopwatch.stop()
    assert spend() == batch


def test_the_cost_is_in_the_summary_and_a_metric(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("OTEL_ML_QUIET", raising=False)
    with otel_ml.init(tmp_path):
        for _ in otel_ml.steps(range(3)):
            _cost.add(100 * 10**9)
            time.sleep(0.35)  # A share is given only of a second or more.
    assert re.search(r"\n  cost   otel-ml took 5[^\n]* of CPU, \d+% of step time\n", capsys.readouterr().err)
    assert 300 < Recorded(tmp_path).points("ml.telemetry.cpu.time")[-1]["asDouble"] < 330
