"""On TensorFlow, ordinary steps soon run a function without the gradients. It must make no difference."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import otel_ml
from otel_ml.adapters.tensorflow import lean
from tests.adapters.keras.models import GRADIENT, data, fit, layers, net

AT = 20  # Well after it has taken over.


@pytest.fixture
def calls(monkeypatch):
    made, call = [], lean.Lean.__call__
    monkeypatch.setattr(lean.Lean, "__call__", lambda *args, **kw: made.append(None) or call(*args, **kw))
    return made


def at(number, action):
    def batch_ends(batch, logs):
        if batch == number:
            action()

    return [keras.callbacks.LambdaCallback(on_train_batch_end=batch_ends)]


def with_layer(layer, **options):
    first, last = layers()
    model = keras.Sequential([keras.Input((4,)), first, layer, last])
    schedule = keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.99)
    model.compile(keras.optimizers.Adam(schedule), "mse", metrics=["mae"], **options)
    return model


def test_it_trains_and_records_the_same(record, calls):
    def trained():
        model = with_layer(keras.layers.Dropout(0.25, seed=1))
        history = fit(model, 218, epochs=2, validation_data=data(62)).history
        return model.get_weights(), history

    def scalars(recorded):
        names = [(name, mode) for name in ("loss", "batch_size", "mae") for mode in ("train", "eval")]
        return [(recorded.numbers(*each), recorded.values(*each)) for each in [*names, ("learning_rate",)]]

    plain = trained()
    with record(save_interval=1) as slowly:
        trained()
    assert not calls
    with record() as recorded:
        np.testing.assert_equal(trained(), plain)
    assert len(calls) > 100
    assert recorded.counts == {"train": 110, "eval": 32}
    assert scalars(recorded) == scalars(slowly)
    assert (recorded.phases()["data"] > 0).all()
    assert recorded.summary(GRADIENT, 100).l2 == slowly.summary(GRADIENT, 100).l2


def test_control_flow_and_sparse_gradients_stay_bit_identical(record, calls, monkeypatch):
    def trained():
        keras.utils.set_random_seed(0)
        k = keras.layers
        body = [k.Embedding(50, 8), k.Conv1D(8, 3, activation="relu"), k.BatchNormalization(), k.SimpleRNN(4)]
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *body, k.Dense(1)])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(clipnorm=1.0)), "mse")
        ids = np.random.default_rng(0).integers(0, 10, (4 * AT, 6))
        model.fit(ids, ids[:, 0], batch_size=4, verbose=0)
        return model.get_weights()

    monkeypatch.setattr(lean, "LATE", 12)
    plain = trained()
    with record() as recorded:
        np.testing.assert_equal(trained(), plain)
    assert calls and recorded.numbers("learning_rate") == list(range(AT))


def test_a_seeded_generator_in_the_graph_is_not_started_again(record):
    def trained():
        model = with_layer(keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), seed=1)))
        fit(model, 4 * AT)
        return model.get_weights()

    plain = trained()
    with record():
        np.testing.assert_equal(trained(), plain)


def test_xla_compiles_once(record, calls):
    with record() as recorded:
        fit(net(jit_compile=True), 4 * AT)
    assert not calls and recorded.numbers("loss") == list(range(AT))


def test_doubles_keep_their_digits(record, calls):
    def losses(**settings):
        with record(**settings) as recorded:
            fit(net(), 4 * AT)
        return recorded.values("loss")

    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    try:
        assert losses() == losses(save_interval=1) and calls
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("automatic", [True, False])
def test_what_a_callback_saves_goes_to_its_own_step(record, calls, automatic):
    with record(instrument=automatic) as recorded:
        callbacks = [] if automatic else [otel_ml.callback("keras")]
        fit(net(), 120, callbacks=callbacks + at(AT, lambda: otel_ml.save_scalar("own", 1.0)))
    assert calls and recorded.numbers("own") == [AT] and recorded.numbers("loss") == list(range(30))


def test_a_step_whose_callback_fails_keeps_its_loss(record, calls):
    with record() as recorded, pytest.raises(ZeroDivisionError):
        fit(net(), 120, callbacks=at(AT, lambda: 1 / 0))
    assert calls and recorded.numbers("loss") == list(range(AT + 1))
    assert np.flatnonzero(recorded.run.step_table("train").flags).tolist() == [AT]


def test_a_failure_after_the_last_batch_is_no_step(record, calls, monkeypatch):
    model = net()
    monkeypatch.setattr(model, "_get_metrics_result_or_logs", lambda logs: 1 / 0)
    with record() as recorded, pytest.raises(ZeroDivisionError):
        fit(model, 4 * AT)
    assert calls and recorded.counts == {"train": AT}
