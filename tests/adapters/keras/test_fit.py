"""These run on the backend in KERAS_BACKEND. test_backends.py runs them on the others."""

import keras
import numpy as np
import pytest

import otel_ml
from otel_ml.testing import capture
from tests.adapters.keras.models import (
    BACKEND,
    BIAS,
    GRADIENT,
    KERNEL,
    assert_descent,
    by_numpy,
    data,
    descend,
    fit,
    net,
)

RAW = {"collections": ["weights", "gradients"], "save_interval": 1}
WAYS = {"default": {}, "three at once": {"steps_per_execution": 3}}
if BACKEND == "tensorflow":
    WAYS |= {
        "xla": {"jit_compile": True},
        "xla, two at once": {"jit_compile": True, "steps_per_execution": 2},
    }
if BACKEND != "torch":
    WAYS["eager"] = {"run_eagerly": True}


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_each_batch_has_its_own_loss_weights_and_gradients(record, options):
    plain, model = net(**options), net(**options)
    steps = descend(model.get_weights(), 18)
    history = fit(plain, 18).history
    with record(**RAW) as recorded:
        assert fit(model, 18).history == history
    np.testing.assert_equal(model.get_weights(), plain.get_weights())
    assert_descent(recorded, steps)
    assert recorded.values("batch_size") == [4, 4, 4, 4, 2]
    assert recorded.values("learning_rate") == [0.125] * 5


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_a_step_has_the_same_scalars_whether_or_not_it_is_summarised(record, options):
    def clear(batch, logs):
        logs.clear()

    found = []
    for settings in ({"save_interval": 1}, {}):
        schedule = keras.optimizers.schedules.ExponentialDecay(0.125, 1, 0.9)
        model = net(keras.optimizers.SGD(schedule), metrics=["mae"], **options)
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=clear)]
        with record(**settings) as recorded:
            fit(model, 34, epochs=2, validation_data=data(22), callbacks=callbacks)
        found.append(
            [
                recorded.values(name, mode)
                for name in ("loss", "batch_size", "mae")
                for mode in ("train", "eval")
            ]
        )
        assert recorded.values("learning_rate") == pytest.approx(
            [0.125 * 0.9**n for n in range(18)], rel=1e-4
        )
    assert found[0] == found[1] and len(found[0][0]) == 18


def test_validation_evaluation_and_prediction(record):
    model, (x, y) = net(metrics=["mae"]), data(8)
    with record() as recorded:
        history = fit(model, epochs=2, validation_data=(x, y)).history
        model.evaluate(x, y, batch_size=4, verbose=0)
        model.predict(x[:7], batch_size=4, verbose=0)
    assert recorded.counts == {"train": 6, "eval": 6, "predict": 2}
    expected = [by_numpy(model.get_weights(), x[at : at + 4], y[at : at + 4])[0] for at in (0, 4)]
    assert recorded.values("loss", "eval")[2:] == pytest.approx(expected * 2, rel=1e-5)
    assert recorded.values("mae")[2::3] == pytest.approx(history["mae"])
    assert recorded.values("batch_size", "predict") == [4, 3]
    assert (recorded.phases()["data"] >= 0).all()
    assert {"loss", "mae", "val_loss", "val_mae", "batch"} <= set(recorded.run.tensor_names())
    assert recorded.run.hyperparameters["optimizer"] == "SGD"
    assert recorded.values("grad_norm")[0] > 0


def test_single_batches(record):
    model, (x, y) = net(metrics=["mae"]), data(12)
    steps = descend(model.get_weights(), 12)
    with record(**RAW) as recorded:
        results = [model.train_on_batch(x[at : at + 4], y[at : at + 4]) for at in (0, 4, 8)]
        tested = model.test_on_batch(x, y, return_dict=True)
        model.predict_on_batch(x)
    assert recorded.counts == {"train": 3, "eval": 1, "predict": 1}
    assert_descent(recorded, steps)
    assert recorded.values("mae") == [float(each[1]) for each in results]
    assert recorded.values("loss", "eval") == pytest.approx([tested["loss"]])


def test_a_batch_in_a_step_marked_by_hand_counts_once(record):
    model, (x, y) = net(), data(4)
    with record() as recorded, otel_ml.step():
        loss = model.train_on_batch(x, y)
    assert recorded.values("loss") == pytest.approx([float(loss)])
    assert recorded.values("batch_size") == [4]


def test_inputs_outputs_layers_and_the_optimizer(record):
    model, (x, _) = net(keras.optimizers.Adam()), data(12)
    before = model.get_weights()
    with record(collections=["inputs", "outputs", "layers", "optimizer_variables"]) as recorded:
        fit(model)
        predicted = model.predict(x[:4], verbose=0)
    tensor, hidden = recorded.run.tensor, np.tanh(x[:4] @ before[0] + before[1])
    np.testing.assert_equal(tensor("inputs").value(2, "train"), x[8:])
    np.testing.assert_allclose(tensor("outputs").value(0, "train"), hidden @ before[2], atol=1e-5)
    np.testing.assert_equal(tensor("outputs").value(0, "predict"), predicted)
    np.testing.assert_equal(tensor("inputs").value(0, "predict"), x[:4])
    assert tensor("Adam/iter:0").value(2, "train") == 3
    assert len(recorded.run.tensor_names(collection="optimizer_variables")) == 2 + 2 * 4
    if BACKEND != "jax":
        np.testing.assert_allclose(tensor("hidden/outputs").value(0, "train"), hidden, atol=1e-5)


@pytest.mark.parametrize("dynamic", [True, False])
def test_gradients_are_unscaled(record, dynamic):
    sgd = keras.optimizers.SGD(0.125, loss_scale_factor=None if dynamic else 64)
    model = net(keras.optimizers.LossScaleOptimizer(sgd) if dynamic else sgd)
    steps = descend(model.get_weights(), 12)
    with record(**RAW) as recorded:
        fit(model)
    assert_descent(recorded, steps)


def test_an_overflow_is_a_skipped_update(record):
    model = net(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=3e38))
    with record() as recorded:
        fit(model, 4)
    assert [span.get("ml.step.skipped") for span in recorded.spans if span["name"] == "train step"] == [True]
    assert GRADIENT not in recorded.run.summary_names()


def test_accumulated_batches_make_one_step(record):
    model = net(keras.optimizers.SGD(0.125, gradient_accumulation_steps=2))
    steps = descend(model.get_weights(), 16, size=8)
    with record(**RAW) as recorded:
        fit(model, 20)
    assert_descent(recorded, steps)
    assert recorded.values("batch_size") == [8, 8]


def test_data_of_unknown_length_gives_no_step_too_many(record):
    x, y = data(12)
    with record() as recorded:
        net().fit(((x[at : at + 4], y[at : at + 4]) for at in (0, 4, 8)), shuffle=False, verbose=0)
    assert recorded.counts == {"train": 3}


def test_a_model_that_was_compiled_and_trained_before_the_run(record):
    fit(model := net())
    steps = descend(model.get_weights(), 12)
    with record(**RAW) as recorded:
        fit(model)
    assert_descent(recorded, steps)
    fit(model)


def test_a_model_that_its_first_batch_builds(record):
    model = keras.Sequential([keras.layers.Dense(1, name="hidden")])
    model.compile("sgd", "mse")
    with record() as recorded:
        fit(model)
    assert recorded.summary(BIAS).zero_count == 1


@pytest.mark.parametrize("instrument", [True, False])
def test_the_callback_records_once(record, instrument):
    model, apply = net(), keras.optimizers.SGD.apply
    steps = descend(model.get_weights(), 12)
    with record(instrument=instrument, **RAW) as recorded:
        callbacks = [otel_ml.callback("keras")]
        fit(model, callbacks=callbacks, validation_data=data(4))
        assert instrument or keras.optimizers.SGD.apply is apply
    assert_descent(recorded, steps)
    assert (recorded.counts["eval"], len(callbacks)) == (1, 1)
    fit(model, callbacks=callbacks)  # With no run.


def test_the_callback_outlives_an_error(record):
    model, apply = net(), keras.optimizers.SGD.apply
    failing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / (1 - batch))
    with record(instrument=False) as recorded:
        with pytest.raises(ZeroDivisionError):
            fit(model, callbacks=[otel_ml.callback("keras"), failing])
        fit(model, callbacks=[otel_ml.callback("keras")])
        assert keras.optimizers.SGD.apply is apply
    assert recorded.counts == {"train": 5}


def test_a_collection_takes_variables_and_a_layers_output(record):
    model, mine = net(), otel_ml.Collection("mine")
    kernel, before = model.layers[0].kernel, model.get_weights()[0]
    mine.add_tensor([kernel, model.layers[0].output])
    with record(collections=[mine]) as recorded:
        model.evaluate(*data(4), verbose=0)
    assert set(recorded.run.tensor_names(collection="mine")) == {kernel.path, "hidden/outputs"}
    np.testing.assert_equal(recorded.run.tensor(kernel.path).value(0, "eval"), before)
    assert recorded.run.tensor("hidden/outputs").value(0, "eval").shape == (4, 8)


def test_watch_names_a_model(record):
    model = net()
    with record() as recorded:
        otel_ml.watch(model, "critic")
        fit(model)
    assert KERNEL.replace("hidden", "critic_hidden") in recorded.run.summary_names()
    assert KERNEL not in recorded.run.summary_names()


@pytest.mark.parametrize(("often", "steps"), [("epoch", [15]), (13, [12, 25])])
def test_a_checkpoint_is_a_phase_and_the_rest_of_an_epochs_end_is_not(tmp_path, often, steps):
    class Slow(keras.Sequential):
        def save_own_variables(self, store):
            captured.advance(2)

    saving = keras.callbacks.ModelCheckpoint(
        tmp_path / "m.weights.h5", save_weights_only=True, save_freq=often
    )
    idling = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: captured.advance(60))
    with capture() as captured:
        fit(net(kind=Slow), 60, epochs=2, callbacks=[saving, idling])
    lasting = {
        each["step"]: (each["duration"], each["phases"].get("checkpoint")) for each in captured.steps()
    }
    assert lasting == dict.fromkeys(range(30), (0, None)) | dict.fromkeys(steps, (2, 2))
