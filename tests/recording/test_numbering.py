"""`set_step`, with steps that are marked by hand."""

import numpy as np
import pytest

import otel_ml
from tests.recorded import recording


def train(numbers):
    for number in otel_ml.steps(numbers):
        otel_ml.save_scalar("mine", number)
        otel_ml.save_tensor("array", np.full(2, number))


def test_resuming_from_an_earlier_checkpoint_overwrites_nothing(tmp_path):
    with recording(tmp_path):
        train(range(150))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with recording(tmp_path) as recorded:
        otel_ml.set_step(np.int64(100))
        otel_ml.save_scalar("restored", 1)
        train(range(100, 205))
    assert all(path.read_bytes() == data for path, data in before.items())
    run = recorded.run
    assert (run.attempt, otel_ml.open_run(tmp_path, 1).scalars("mine")[0][-1]) == (2, 149)
    assert recorded.numbers("mine") == recorded.values("mine") == list(range(100, 205))
    assert recorded.numbers("restored") == [100]
    assert run.steps() == run.steps("train") == [100, 102, 110, 200]


@pytest.mark.parametrize("where", ["before", "inside"])
def test_it_can_be_called_on_every_step(record, where, warnings_said):
    numbers = [7, 8, 9, 100, 101]
    with record() as recorded:
        for number in numbers:
            if where == "before":
                otel_ml.set_step(number)
            with otel_ml.step():
                if where == "inside":
                    otel_ml.set_step(number)
                otel_ml.save_scalar("mine", number)
    assert recorded.numbers("mine") == numbers and recorded.run.steps("train") == [7, 9, 100]
    assert not warnings_said()


def test_each_mode_has_its_own_count(record):
    with record() as recorded:
        otel_ml.set_step(40.0, otel_ml.modes.EVAL)
        train(range(2))
        list(otel_ml.steps(range(2), mode="eval"))
    assert [recorded.run.step_table(mode).steps.tolist() for mode in ("train", "eval")] == [[0, 1], [40, 41]]


def test_the_count_does_not_go_back_within_an_attempt(record, warnings_said):
    with record() as recorded:
        train(range(5))
        otel_ml.set_step(4)  # The step that has just ended.
        assert not warnings_said()
        otel_ml.set_step(2)
        train(range(5, 7))
    assert recorded.numbers("mine") == list(range(7))
    assert ["at train step 5" in each for each in warnings_said()] == [True]


@pytest.mark.parametrize(
    "arguments", [(-1,), (1.5,), ("3",), (None,), (10**12,), (float("nan"),), (3, "tune")]
)
def test_what_is_no_step_is_refused_with_a_warning(record, warnings_said, arguments):
    with record() as recorded:
        otel_ml.set_step(*arguments)
        train(range(2))
    assert recorded.numbers("mine") == [0, 1]
    assert ["set_step takes a whole number" in each for each in warnings_said()] == [True]
