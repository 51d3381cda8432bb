"""Evidence for diagnosis, from loops written with a tape."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from otel_ml.diagnosis.checking import check
from tests.adapters.keras.models import data, layers


def stepper(applied=slice(None)):
    model, optimizer = keras.Sequential([keras.Input((4,)), *layers()]), keras.optimizers.SGD(0.1)

    def train_step(x, y, weight=1.0):
        with tf.GradientTape() as tape:
            loss = weight * tf.reduce_mean((model(x) - y) ** 2)
        variables = model.trainable_variables
        optimizer.apply(tape.gradient(loss, variables)[applied], variables[applied])

    return train_step


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function])
def test_units_updates_and_a_bad_batch(record, wrap):
    x, y = data(8)
    with record() as recorded:
        step = wrap(stepper(slice(2, None)))
        for number in range(6):
            step(x * np.float32(np.nan if number == 4 else 1), y)
    found = {(each.kind, each.step): each.data for each in recorded.run.notes()}
    assert found["units", 2]["modules"]["hidden"]["rows"] == 8
    assert sorted(found["updates", 2]["unowned"]) == ["weights/hidden/bias:0", "weights/hidden/kernel:0"]
    assert [key for key in found if key[0] == "origin"] == [("origin", 4)]
    assert found["origin", 4]["subject"] == "input"


def test_a_layer_that_is_never_applied_is_found_with_a_summary_on_every_step(record):
    x, y = data(8)
    with record(save_interval=1) as recorded:
        step = tf.function(stepper(slice(2, None)))
        for _ in range(65):
            step(x, y)
    (finding,) = (each for each in check(recorded.run).findings if each.rule == "not_updating")
    assert "No optimizer holds them" in finding.evidence and finding.step < 5


def test_each_retrace_is_noted_on_its_step(record):
    with record() as recorded:
        step = tf.function(stepper())
        for weight in (1.0, 1.0, 0.5, 1.0, 0.25):
            step(*data(8), weight)
    notes = list(recorded.run.notes("recompile"))
    assert [(each.step, each.data["function"], each.data["count"]) for each in notes] == [
        (2, "train_step", 2),
        (4, "train_step", 3),
    ]
    assert 0 < notes[0].data["seconds"] <= recorded.durations()[2] + 1


def trainings(recorded):
    return [(each.step, each.data) for each in recorded.run.notes("training")]


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function])
def test_another_models_training_is_told_apart(record, wrap):
    with record() as recorded:
        for _ in range(2):
            step = wrap(stepper())
            for _ in range(3):
                step(*data(8))
    assert trainings(recorded) == [(3, {"resumed": False})]


def test_losses_that_are_at_odds_need_not_fall(record):
    first, second = tf.Variable(1.0), tf.Variable(1.0)
    optimizers = keras.optimizers.SGD(0.01), keras.optimizers.SGD(0.01)

    @tf.function
    def step():
        for optimizer, variable, sign in zip(optimizers, (first, second), (1, -1), strict=True):
            with tf.GradientTape() as tape:
                loss = 1 + sign * first * second
            optimizer.apply([tape.gradient(loss, variable)], [variable])

    with record() as recorded:
        for _ in range(700):
            step()
    assert trainings(recorded) == [(0, {"shared": True})]
    assert "loss_not_decreasing" not in {each.rule for each in check(recorded.run).findings}
