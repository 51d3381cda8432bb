"""Gradient descent in plain JAX."""

import json

import jax
import jax.numpy as jnp

x = jax.random.normal(jax.random.key(0), (64, 3))
y = x @ jnp.array([1.0, -2.0, 0.5])


@jax.jit
def update(w):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
    return w - 0.1 * gradient, loss


w = jnp.zeros(3)
for _ in range(30):
    w, loss = update(w)
print(json.dumps({"steps": {}, "result": w.tolist()}))
