"""Ordinary rounds take a faster way, which must record the same."""

import threading

import numpy as np
import pytest
import xgboost

import otel_ml
from otel_ml.recording import active
from otel_ml.recording.streaks import Streak
from tests.adapters.xgboost.boosting import Act, matrix, train

AT = 20  # Well within a streak.


@pytest.fixture(autouse=True)
def turns(monkeypatch):
    taken, turn = [], Streak.turn
    monkeypatch.setattr(Streak, "turn", lambda streak: taken.append(turn(streak)) or taken[-1])
    yield
    assert sum(taken) > 8


def at(number, action, moment="after_iteration"):
    return [Act(moment, lambda now: now == number and action() and False)]


def assert_whole(recorded, log):
    rounds = list(range(len(log["valid"]["auc"])))
    assert recorded.run.step_table("train").steps.tolist() == recorded.numbers("loss") == rounds
    assert recorded.values("valid-auc") == log["valid"]["auc"]
    assert recorded.values("loss") == log["train"]["logloss"]


def test_every_round_has_its_scores_and_phases_and_no_time_goes_missing(record):
    with record() as recorded:
        _, log = train(130)
    assert_whole(recorded, log)
    assert recorded.values("batch_size") == [120] * 130
    assert recorded.run.tensor("valid-auc").steps() == [0, 2, 10, 100]
    assert all((recorded.phases()[name] > 0).all() for name in ("boost", "evaluate", "other"))
    table = recorded.run.step_table("train")
    np.testing.assert_array_equal(table.starts[1:], (table.starts + table.durations)[:-1])


def test_what_a_callback_saves_or_marks_goes_to_its_own_round(record):
    def mark():
        with otel_ml.phase("extra"):
            pass

    with record() as recorded:
        _, log = train(40, callbacks=at(AT, lambda: otel_ml.save_scalar("own", 1.0)) + at(AT + 5, mark))
    assert_whole(recorded, log)
    assert recorded.numbers("own") == [AT]
    assert np.flatnonzero(recorded.phases()["extra"] >= 0).tolist() == [AT + 5]


def test_a_step_inside_a_round_is_finished_after_the_earlier_rounds(record):
    def evaluate():
        with otel_ml.step("eval"):
            pass

    with record() as recorded:
        _, log = train(30, callbacks=at(AT, evaluate))
    assert_whole(recorded, log)
    assert recorded.run.step_table("eval").global_steps.tolist() == [AT]


def test_another_thread_can_flush_the_rounds_that_have_ended(record):
    def flush():
        (thread := threading.Thread(target=active.run.recorder.flush)).start()
        thread.join()
        seen.extend(otel_ml.open_run(recorded.folder).scalars("loss")[0])

    seen = []
    with record() as recorded:
        _, log = train(30, callbacks=at(AT, flush))
    assert seen == list(range(AT))
    assert_whole(recorded, log)


def test_the_run_may_end_in_a_round(record):
    with record() as recorded:
        _, log = train(30, callbacks=at(AT, otel_ml.shutdown))
    assert recorded.values("loss") == log["train"]["logloss"][: AT + 1]


def test_a_round_that_fails_is_the_last_and_keeps_its_scores(record):
    with record() as recorded, pytest.raises(ZeroDivisionError):
        train(30, callbacks=at(AT, lambda: 1 / 0))
    assert recorded.numbers("loss") == list(range(AT + 1))
    assert np.flatnonzero(recorded.run.step_table("train").flags).tolist() == [AT]


def test_a_metric_may_appear_late(record):
    def metric(predicted, data):
        calls.append(None)
        return ("early" if len(calls) <= AT else "late"), float(len(calls))

    calls, data = [], matrix()
    with record() as recorded:
        xgboost.train({}, data, 30, evals=[(data, "train")], custom_metric=metric, verbose_eval=False)
    assert recorded.numbers("train-late") == list(range(AT, 30))
    assert recorded.values("train-late") == list(range(AT + 1, 31))
