"""Small models and their data, for any backend."""

import keras
import numpy as np

BACKEND = keras.backend.backend()
KERNEL, BIAS = "hidden/weights/hidden/kernel:0", "hidden/weights/hidden/bias:0"
GRADIENT = "gradients/hidden/kernelGrad"


def data(samples):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(samples, 4)).astype("float32")
    return x, (x[:, :1] - x[:, 1:2]).astype("float32")


def layers():
    keras.utils.set_random_seed(0)
    return [keras.layers.Dense(8, "tanh", name="hidden"), keras.layers.Dense(1, name="head")]


def net(optimizer=None, kind=keras.Sequential, **options):
    model = kind([keras.Input((4,)), *layers()])
    model.compile(optimizer or keras.optimizers.SGD(0.125), "mse", **options)
    return model


def fit(model, samples=12, **options):
    return model.fit(*data(samples), batch_size=4, shuffle=False, verbose=0, **options)


def by_numpy(weights, x, y):
    """The loss of `net`, and the gradient of each weight."""
    kernel, bias, head, head_bias = (np.float64(each) for each in weights)
    hidden = np.tanh(x @ kernel + bias)
    error = hidden @ head + head_bias - y
    back = 2 * error / len(x)
    inner = back @ head.T * (1 - hidden**2)
    return np.mean(error**2), [x.T @ inner, inner.sum(0), hidden.T @ back, back.sum(0)]


def descend(weights, samples, size=4):
    """What plain SGD makes of them: each step's loss, and the first kernel with its gradient."""
    (x, y), steps = data(samples), []
    for start in range(0, samples, size):
        loss, gradients = by_numpy(weights, x[start : start + size], y[start : start + size])
        steps.append((loss, weights[0], gradients[0]))
        weights = [weight - 0.125 * gradient for weight, gradient in zip(weights, gradients, strict=True)]
    return steps


def assert_descent(recorded, steps, kernel=KERNEL):
    assert recorded.counts["train"] == len(steps)
    np.testing.assert_allclose(recorded.values("loss"), [each[0] for each in steps], rtol=1e-4)
    for number, (_, weight, gradient) in enumerate(steps):
        np.testing.assert_allclose(recorded.run.tensor(kernel).value(number, "train"), weight, atol=1e-5)
        np.testing.assert_allclose(recorded.run.tensor(GRADIENT).value(number, "train"), gradient, atol=1e-5)
