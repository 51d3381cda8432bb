"""Evidence for diagnosis. These too run on every backend."""

import keras
import numpy as np
import pytest
from keras import layers
from pytest import approx

from tests.adapters.keras.models import BACKEND, KERNEL, data, fit, net
from tests.adapters.keras.test_fit import WAYS

AT = 14  # Between summarised steps.
sees_layers = pytest.mark.skipif(BACKEND == "jax", reason="no value can leave `jax.grad`")


def notes(recorded, kind):
    return [(each.step, each.data) for each in recorded.run.notes(kind)]


def first_origin(record, model, x, y, **settings):
    with record(**settings) as recorded:
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    ((step, origin),) = notes(recorded, "origin")
    return step, origin["where"], origin.get("subject")


def through(function, **options):
    """A model whose first layer gives zero for a blank sample, and data with one at step `AT`."""
    keras.utils.set_random_seed(0)
    stack = [
        layers.Dense(8, use_bias=False, name="hidden"),
        layers.Lambda(function, name="odd"),
        layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(keras.optimizers.SGD(0.001), "mse", **options)
    x, y = data(72)
    x[4 * AT] = 0
    return model, x, y


@pytest.mark.parametrize("way", sorted(WAYS.keys() - {"xla, two at once"}))
def test_a_bad_gradient_under_a_finite_loss_has_its_own_step(record, way):
    model, x, y = through(lambda x: keras.ops.sqrt(x * x), **WAYS[way])
    assert first_origin(record, model, x, y) == (AT, "gradient", "gradients/hidden/kernelGrad")


@pytest.mark.parametrize("part", [0, 1])
def test_a_bad_batch_is_the_origin(record, part):
    batches = data(72)
    batches[part][4 * AT] = np.nan
    assert first_origin(record, net(), *batches) == (AT, "input", "input")


@sees_layers
def test_the_layer_is_named_if_asked_for(record):
    assert first_origin(record, *through(lambda x: x / x)) == (AT, "unknown", None)
    assert first_origin(record, *through(lambda x: x / x), find_origin=True) == (AT, "module", "odd")


def test_a_scalers_overflow_is_ordinary(record):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), initial_scale=2.0**127)
    with record() as recorded:
        net(optimizer).fit(data(12)[0], data(12)[1] * 1e3, batch_size=4, verbose=0)
    assert float(optimizer.dynamic_scale.numpy()) < 2.0**127 and notes(recorded, "origin") == []


@sees_layers
def test_units_are_counted_in_layers_and_after_them(record):
    def biased(kind, *arguments, **options):
        bias = keras.initializers.Constant(np.array([-30.0, -30.0, 1.0, -30.0]))
        return kind(4, *arguments, kernel_initializer="zeros", bias_initializer=bias, **options)

    stack = [biased(layers.Conv1D, 1, name="conv"), layers.ReLU(name="relu"), layers.Flatten()]
    stack += [biased(layers.Dense, "tanh", name="dense"), layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((4,)), layers.Reshape((2, 2)), *stack])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    with record() as recorded:
        fit(model, 20, validation_data=data(4))
    expected = {
        "relu": {"activation": "relu", "units": 4, "rows": 8, "dead": 0.75, "after": "conv"},
        "dense": {"activation": "tanh", "units": 4, "rows": 4, "saturated": 0.75, "after": "dense"},
    }
    assert notes(recorded, "units") == [(0, {"modules": expected}), (2, {"modules": expected})]


def test_the_update_ratio_is_the_true_one(record):
    model = net()
    before = model.get_weights()[0]
    with record() as recorded:
        fit(model, 4)
    ((_, note),) = notes(recorded, "updates")
    true = np.linalg.norm(model.get_weights()[0] - before) / np.linalg.norm(before)
    assert note["ratios"][KERNEL] == approx(true, rel=1e-3) and note["unchanged"] == []


def test_weights_that_never_move_are_unchanged_unless_frozen(record):
    model = net(keras.optimizers.SGD(0.0))
    model.get_layer("head").trainable = False
    with record() as recorded:
        fit(model)
    assert [sorted(note["unchanged"])[-1:] for _, note in notes(recorded, "updates")] == [[], [KERNEL]]


def test_a_loaded_model_goes_on_from_its_optimizers_count(record, tmp_path):
    fit(model := net())
    model.save(tmp_path / "model.keras")
    with record() as recorded:
        fit(keras.models.load_model(tmp_path / "model.keras"))
    assert recorded.numbers("loss") == [3, 4, 5]


def test_another_models_training_is_told_apart(record):
    with record() as recorded:
        fit(model := net())
        fit(model)
        model.compile(keras.optimizers.SGD(0.01), "mse")
        fit(model)
        fit(net())
    assert notes(recorded, "training") == [(6, {"resumed": True}), (9, {"resumed": False})]
