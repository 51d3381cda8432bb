"""Keras's `fit` on TensorFlow, and a `tf.function` of the program's own."""

import math
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from .cases import Truth, digits, in_layers, named, require, require_flat, require_health, require_overfit

ANY = "mlp cnn rnn transformer"
BATCH, STEPS = 32, 40  # In an epoch.


def build(kind, draw, activation="relu", depth=None, initializer="glorot_uniform", extra=None, dtype=None):
    """A stem, then layers named `hidden0` and so on, and a head. `extra` comes after the first of them."""
    keras.utils.set_random_seed(draw.getrandbits(31))
    width, apart = draw.choice([8, 12] if kind == "cnn" else [32, 48, 64]), draw.random() < 0.5
    x = inputs = keras.Input((64,))
    if kind == "cnn":
        x = layers.Reshape((8, 8, 1))(x)
    elif kind == "rnn":
        x = draw.choice([layers.GRU, layers.LSTM])(width, name="stem")(layers.Reshape((8, 8))(x))
    elif kind == "transformer":
        x = layers.Dense(width, name="stem")(layers.Reshape((4, 16))(x))
        x = x + layers.MultiHeadAttention(2, width // 2, name="attention")(x, x, use_causal_mask=True)
        x = layers.Flatten()(layers.LayerNormalization(name="norm")(x))
    for index in range(depth or (2 if kind in ("mlp", "cnn") else 1)):
        options = {"activation": None if apart else activation, "kernel_initializer": initializer}
        options |= {"name": f"hidden{index}", "dtype": dtype}
        x = (
            layers.Conv2D(width, 3, padding="same", **options)
            if kind == "cnn"
            else layers.Dense(width, **options)
        )(x)
        x = layers.Activation(activation, name=f"act{index}")(x) if apart else x
        x = extra(x) if extra and not index else x
    return keras.Model(inputs, layers.Dense(10, name="head")(layers.Flatten()(x)))


class Fit:
    """It keeps each step's loss, from the running mean that Keras reports."""

    def __init__(self, model, draw, epochs=6, optimizer=None, change=None, data=None, noise=0.1, delay=0.0):
        (images, labels), self.held = data or digits(draw)
        generator = np.random.default_rng(draw.getrandbits(32))
        chosen = generator.integers(len(labels), size=(epochs * STEPS, BATCH))
        x = images[chosen] + generator.normal(0, noise, (*chosen.shape, 64)).astype(np.float32)
        y = labels[chosen]
        if change:
            change(x, y)
        self.model, self.losses, self._total = model, [], 0.0
        criterion = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer or keras.optimizers.Adam(3e-3), criterion, jit_compile=False)
        history = model.fit(
            self._batches(x, y, delay),
            epochs=epochs,
            steps_per_epoch=STEPS,
            validation_data=self.held,
            validation_batch_size=200,
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=self._keep)],
            shuffle=False,
            verbose=0,
        )
        self.validation = history.history["val_loss"]

    @staticmethod
    def _batches(x, y, delay):
        def slowly():
            for batch in zip(x, y, strict=True):
                time.sleep(delay)
                yield batch

        return slowly() if delay else tf.data.Dataset.from_tensor_slices((x, y)).repeat()

    def _keep(self, batch, logs):
        total = logs["loss"] * (batch + 1)
        self.losses.append(total - (self._total if batch else 0))
        self._total = total

    def has_spoilt_weights(self):
        return not all(np.isfinite(each).all() for each in self.model.get_weights())

    def inputs_of(self, name):
        """What a hidden layer's activation is given, by unit."""
        layer = self.model.get_layer(name)
        x = keras.Model(self.model.input, layer.input).call(tf.constant(self.held[0]))
        y = tf.nn.conv2d(x, layer.kernel, 1, "SAME") if x.shape.rank == 4 else x @ layer.kernel
        return (y + layer.bias).numpy().reshape(-1, layer.bias.shape[0])


def healthy(fit):
    require_health(fit.losses, fit.validation)


def plain(kind, draw):
    healthy(Fit(build(kind, draw, draw.choice(["relu", "gelu", "tanh"])), draw))


def warm_up_and_cosine(kind, draw):
    rate = keras.optimizers.schedules.CosineDecay(0.0, 180, warmup_target=5e-3, warmup_steps=60)
    healthy(Fit(build(kind, draw), draw, optimizer=keras.optimizers.AdamW(rate, global_clipnorm=1.0)))


def float16_with_overflows(kind, draw):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(3e-3), 2.0**26, 50)
    healthy(Fit(build(kind, draw, dtype="mixed_float16"), draw, optimizer=optimizer))


def frozen_layer(kind, draw):
    model = build(kind, draw)
    model.get_layer("hidden0").trainable = False
    healthy(Fit(model, draw))


def noisy_labels(kind, draw):
    healthy(Fit(build(kind, draw, extra=layers.Dropout(0.2)), draw, data=digits(draw, wrong=0.1)))


def nan_input(kind, draw):
    at = draw.randrange(15, 75)
    fit = Fit(build(kind, draw), draw, 2, change=lambda x, y: x[at, 3, 5:9].fill(math.nan))
    require(fit.has_spoilt_weights(), "the weights stayed finite")
    return named("input", step=at)


def nan_gradient(kind, draw):
    """One image is blank, so the slope of its length is taken at zero."""
    at = draw.randrange(15, 75)

    def blank(x, y):
        x[at, 0] = 0

    inputs = keras.Input((64,))
    x = layers.Dense(32, use_bias=False, name="stem")(inputs)
    x = x + 0.01 * keras.ops.sqrt(keras.ops.sum(x * x, axis=1, keepdims=True))
    keras.utils.set_random_seed(draw.getrandbits(31))
    model = keras.Model(inputs, layers.Dense(10, name="head")(layers.Dense(32, "tanh", name="hidden0")(x)))
    losses = Fit(model, draw, 2, change=blank).losses
    require(math.isfinite(losses[at]) and math.isnan(losses[at + 1]), "the loss was not finite, or stayed so")
    return named("gradients/stem/kernelGrad", step=at)


def large_initial_weights(kind, draw):
    initializer = keras.initializers.VarianceScaling(draw.uniform(40, 70))
    fit = Fit(build(kind, draw, depth=9, initializer=initializer), draw, 3)
    require(not fit.has_spoilt_weights() and min(fit.losses[:10]) > 1e5, "it did not explode")
    return in_layers(["stem", "head", *(f"hidden{index}" for index in range(9))])


def deep_sigmoids(kind, draw):
    model = build(kind, draw, "sigmoid", depth=14)
    before = model.get_layer("hidden0").kernel.numpy()
    require_flat(Fit(model, draw, 3, keras.optimizers.SGD(0.02)).losses)
    require(np.abs(model.get_layer("hidden0").kernel.numpy() - before).max() < 1e-6, "the first layer learnt")
    return in_layers(["stem", *(f"hidden{index}" for index in range(7))])


def dead_layer(kind, draw):
    model = build(kind, draw)
    (bias := model.get_layer("hidden0").bias).assign(np.full(bias.shape, -draw.uniform(8, 20)))
    require((Fit(model, draw, 3).inputs_of("hidden0").max(0) <= 0).mean() >= 0.9, "the units live")
    return in_layers(["hidden0", "act0"])


def saturated_layer(kind, draw):
    model = build(kind, draw, draw.choice(["tanh", "sigmoid"]))
    (kernel := model.get_layer("hidden0").kernel).assign(kernel * draw.uniform(300, 600))
    require((np.abs(Fit(model, draw, 3).inputs_of("hidden0")) > 5.3).mean() > 0.85, "they are not saturated")
    return in_layers(["hidden0", "act0"])


def reset_after_each_update(kind, draw):
    """A constraint that was meant to bound the weights pins them."""
    model = build(kind, draw)
    kernel = model.get_layer("hidden0").kernel
    pinned = kernel.numpy()
    kernel.constraint = type(
        "Pin", (keras.constraints.Constraint,), {"__call__": lambda self, w: w * 0 + pinned}
    )()
    require(Fit(model, draw, 3) and (kernel.numpy() == pinned).all(), "it moved")
    return in_layers(["hidden0"])


def rate_too_low(kind, draw):
    require_flat(
        Fit(build(kind, draw), draw, optimizer=keras.optimizers.Adam(draw.uniform(3e-8, 6e-8))).losses
    )
    return Truth([".*(kernel|bias|gamma|beta).*"])


def labels_out_of_step(kind, draw):
    def shift(x, y):
        y[:] = np.roll(y, 1, axis=0)

    require_flat(Fit(build(kind, draw, "gelu"), draw, 14, keras.optimizers.Adam(1e-3), shift).losses)
    return named("loss")


def corrupt_batch(kind, draw):
    at = draw.randrange(200, 270)

    def corrupt(x, y):
        y[at] = (y[at] + 5) % 10

    losses = Fit(build(kind, draw), draw, 8, change=corrupt).losses
    require(losses[at] > 8 * max(losses[at - 30 : at]), "the loss did not stand out")
    return named("loss", step=at)


def few_noisy_samples(kind, draw):
    fit = Fit(build(kind, draw), draw, 15, data=digits(draw, 128, wrong=0.3), noise=0)
    require_overfit(fit.losses, fit.validation)
    return named("loss")


def slow_generator(kind, draw):
    Fit(build(kind, draw), draw, 3, delay=draw.uniform(0.04, 0.06))
    return named("data")


def python_argument(kind, draw):
    """Each new Python number makes a new trace."""
    model, optimizer = build(kind, draw), keras.optimizers.SGD(0.05)
    images, labels = digits(draw)[0]

    @tf.function
    def train_step(x, y, weight):
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True)
            loss = weight * tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    for step in range(40):
        rows = slice(step * BATCH, (step + 1) * BATCH)
        train_step(tf.constant(images[rows]), tf.constant(labels[rows]), 1 - step / 1000)
    return Truth([r"(.*\.)?train_step"])


CASES = [
    (None, plain, 3, ANY),
    (None, warm_up_and_cosine, 1, ANY),
    (None, float16_with_overflows, 1, "mlp"),
    (None, frozen_layer, 1, "mlp cnn"),
    (None, noisy_labels, 1, "mlp cnn"),
    ("non_finite", nan_input, 1, ANY),
    ("non_finite", nan_gradient, 1, "mlp"),
    ("exploding_gradients", large_initial_weights, 1, "mlp cnn"),
    ("vanishing_gradients", deep_sigmoids, 1, "mlp cnn"),
    ("dead_units", dead_layer, 1, ANY),
    ("saturated_activation", saturated_layer, 1, ANY),
    ("not_updating", reset_after_each_update, 1, "mlp cnn"),
    ("update_ratio", rate_too_low, 1, "mlp cnn"),
    ("loss_not_decreasing", labels_out_of_step, 1, "mlp cnn"),
    ("loss_spike", corrupt_batch, 1, "mlp cnn"),
    ("overfit", few_noisy_samples, 1, "mlp cnn"),
    ("input_bound", slow_generator, 1, "mlp cnn"),
    ("recompiles", python_argument, 1, "mlp cnn"),
]
