"""A JAX training loop, marked by hand. The markers stay outside the jitted function."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import otel_ml

x, y = load_digits(return_X_y=True)
x = x.astype("float32") / 16
(x_train, x_test), (y_train, y_test) = (x[:1440], x[1440:]), (y[:1440], y[1440:])


def layer(key, inputs, outputs):
    return {"weight": jax.random.normal(key, (inputs, outputs)) / inputs**0.5, "bias": jnp.zeros(outputs)}


def logits(params, x):
    hidden = jax.nn.relu(x @ params["hidden"]["weight"] + params["hidden"]["bias"])
    return hidden @ params["head"]["weight"] + params["head"]["bias"]


def cross_entropy(params, x, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits(params, x)), y[:, None], axis=1).mean()


@jax.jit
def update(params, x, y):
    loss, grads = jax.value_and_grad(cross_entropy)(params, x, y)
    return jax.tree.map(lambda param, grad: param - 0.2 * grad, params, grads), loss, grads


first, second = jax.random.split(jax.random.key(0))
params = {"hidden": layer(first, 64, 64), "head": layer(second, 64, 10)}
batches = [(x_train[start : start + 32], y_train[start : start + 32]) for start in range(0, 1440, 32)]

with otel_ml.init():
    for _ in range(10):
        for batch in otel_ml.steps(batches):
            otel_ml.save_tensor("params", params)  # params/hidden/weight, and so on
            params, loss, grads = update(params, *batch)
            otel_ml.save_scalar("loss", loss)
            otel_ml.save_tensor("gradient", grads)

print(f"test accuracy {(logits(params, x_test).argmax(axis=1) == y_test).mean():.1%}")
