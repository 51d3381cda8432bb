import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

from otel_ml.adapters.tensorflow import private
from tests.adapters.keras.models import BIAS, GRADIENT, KERNEL, assert_descent, data, descend, fit, net
from tests.smdebug_oracle import read_with_smdebug


class OwnStep(keras.Sequential):
    """It reports a running mean under a name of its own, and halves its gradients."""

    def __init__(self, *args):
        super().__init__(*args)
        self.mean = keras.metrics.Mean(name="total")

    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x) - y) ** 2)
        self.optimizer.apply(
            [each / 2 for each in tape.gradient(loss, self.trainable_weights)], self.trainable_weights
        )
        self.mean.update_state(loss)
        return {"loss": self.mean.result(), "twice": 2 * loss}


def test_a_custom_train_step(record):
    model = net(keras.optimizers.SGD(0.25), OwnStep)
    steps = descend(model.get_weights(), 12)
    with record(collections=["weights", "gradients"], save_interval=1) as recorded:
        fit(model)
    assert_descent(recorded, steps)
    assert recorded.values("twice") == [2 * each for each in recorded.values("loss")]


@pytest.mark.parametrize("xla", [False, True])
def test_a_larger_model_stays_bit_identical(record, xla):
    def trained():
        keras.utils.set_random_seed(0)
        k = keras.layers
        body = [k.Embedding(50, 8, name="words"), k.Conv1D(8, 3, activation="relu"), k.BatchNormalization()]
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *body, k.Flatten(), k.Dense(1)])
        model.compile(keras.optimizers.Adam(clipnorm=1.0), "mse", jit_compile=xla)
        ids = np.random.default_rng(0).integers(0, 10, (24, 6))
        model.fit(ids, ids[:, 0], batch_size=8, verbose=0)
        return model.get_weights()

    plain = trained()
    with record() as recorded:
        np.testing.assert_equal(trained(), plain)
    summary = recorded.summary("gradients/words/embeddingsGrad")
    assert (summary.count, summary.zero_count) == (400, 320)


def test_smdebug_reads_it(record):
    model = net(keras.optimizers.Adam(), metrics=["mae"])
    with record(collections="all") as recorded:
        fit(model, validation_data=data(4))
    seen = read_with_smdebug(recorded.folder)
    members = {name: set(each["tensor_names"]) for name, each in seen["collections"].items()}
    assert members["weights"] == {KERNEL, KERNEL.replace("hidden", "head")}
    assert members["biases"] == {BIAS, BIAS.replace("hidden", "head")}
    assert members["losses"] == {"loss", "val_loss"}
    assert GRADIENT in members["gradients"]
    others = {
        "hidden/inputs",
        "hidden/outputs",
        "Adam/iter:0",
        "Adam/learning_rate:0",
        "mae",
        "val_mae",
        "batch",
    }
    assert others <= set(seen["tensors"])


def test_where_a_hook_has_moved_the_loss_is_still_each_batchs(record, monkeypatch, warnings_said):
    monkeypatch.setattr(private, "FunctionType", None)
    model = net()
    steps = descend(model.get_weights(), 10)
    with record() as recorded:
        fit(model, 10)
    assert recorded.values("loss") == pytest.approx([each[0] for each in steps], rel=1e-4)
    assert KERNEL in recorded.run.summary_names()
    (warning,) = warnings_said()
    assert tf.__version__ in warning


def test_a_method_that_has_moved_costs_only_its_own_steps(record, monkeypatch, warnings_said):
    for base in [each for each in keras.Model.__mro__ if "predict_on_batch" in vars(each)]:
        monkeypatch.delattr(base, "predict_on_batch")
    with record() as recorded:
        fit(net())
    (warning,) = warnings_said()
    assert f"keras {keras.__version__} has no `Trainer.predict_on_batch`" in warning
    assert recorded.counts == {"train": 3}


def test_keras_2_gets_one_warning_and_only_if_it_fits(record, monkeypatch, warnings_said):
    model = net()
    with monkeypatch.context() as patch:
        patch.delattr(keras, "ops")
        with record() as recorded:
            assert not warnings_said()
            fit(model, epochs=2)
    (warning,) = warnings_said()
    assert f"keras {keras.__version__}" in warning
    assert not recorded.folder.exists()


def test_no_gradient_outlives_its_step(record):
    def gradients():
        return sum(type(each).__name__ == "EagerTensor" and each.shape == (4, 8) for each in gc.get_objects())

    with record():
        fit(model := net())
        gc.collect()
        before = gradients()
        gc.disable()
        try:
            fit(model, 48)
            assert gradients() == before
        finally:
            gc.enable()
