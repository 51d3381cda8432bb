"""The verdict at exit claims no more than was checked."""

import math
from contextlib import suppress

import pytest

import otel_ml
from tests.diagnosis.made_up import falling, noise
from tests.diagnosis.test_live import train


@pytest.fixture
def summary(tmp_path, capsys):
    def of(program, **settings):
        with otel_ml.init(tmp_path / "run", **settings):
            program()
        lines = capsys.readouterr().err.splitlines()
        assert max(len(line) for line in lines if str(tmp_path) not in line) <= 80
        return " ".join(" ".join(lines).split())

    return of


def test_a_run_that_learnt_is_called_sound(summary):
    said = summary(lambda: train(falling()))
    assert said.startswith("otel-ml: no NaN, failed step or other finding; the loss went from 2.")
    assert "too short" not in said


def test_a_short_run_is_too_short_to_tell(summary):
    assert "too short to tell whether it learns" in summary(lambda: train([2.3] * 12))


def test_a_run_without_a_loss_says_so(summary):
    said = summary(lambda: list(otel_ml.steps(range(200))))
    assert "no loss was recorded" in said and "save_scalar" in said and "no NaN" not in said


def test_a_nan_is_not_denied_when_its_rule_is_off(summary):
    said = summary(lambda: train([1, math.nan]), rules="all=off")
    assert said.startswith("otel-ml: no finding, but the loss went from 1 to NaN.")


def test_a_warning_that_was_taken_back_is_accounted_for(summary, warnings_said):
    said = summary(lambda: train([*(2.3 + noise(4200, 0.03)), *falling(4200)]))  # More than a batch of each.
    assert "loss_not_decreasing" in warnings_said()[0]
    assert said.startswith("otel-ml: no NaN") and "warning of loss_not_decreasing no longer holds" in said


def test_a_component_that_failed_beside_steps_is_the_verdict(summary):
    def program():
        train(falling(3))
        with suppress(KeyError), otel_ml.component("lookup"):
            raise KeyError

    assert summary(program).startswith("otel-ml: lookup failed in 1 of 1 call.")
