"""No Keras: `tf.Module`s that make their variables when first called, and updates by `assign_sub`."""

import json

import tensorflow as tf
from sklearn.datasets import load_digits

tf.random.set_seed(0)
x, y = load_digits(return_X_y=True)
rows = tf.data.Dataset.from_tensor_slices(((x / 16).astype("float32"), y))
training, held_out = rows.take(320).batch(32), rows.skip(320).take(96).batch(32)


class Dense(tf.Module):
    def __init__(self, width, activation=tf.identity):
        super().__init__()
        self.width, self.activation, self.w = width, activation, None

    def __call__(self, x):
        if self.w is None:
            self.w = tf.Variable(tf.random.normal([x.shape[1], self.width], stddev=0.1))
            self.b = tf.Variable(tf.zeros([self.width]))
        return self.activation(x @ self.w + self.b)


class MLP(tf.Module):
    def __init__(self):
        super().__init__()
        self.layers = [Dense(32, tf.nn.relu), Dense(10)]

    @tf.function
    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Momentum:
    def __init__(self):
        self.velocities = None

    def apply(self, gradients, variables):
        self.velocities = self.velocities or [tf.Variable(tf.zeros_like(each)) for each in variables]
        for gradient, variable, velocity in zip(gradients, variables, self.velocities, strict=True):
            variable.assign_sub(0.1 * velocity.assign(0.9 * velocity + gradient))


def loss_of(logits, labels):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


model, optimizer, losses, held_out_losses = MLP(), Momentum(), [], []
for _ in range(3):
    for batch, labels in training:
        with tf.GradientTape() as tape:
            loss = loss_of(model(batch), labels)
        optimizer.apply(tape.gradient(loss, model.variables), model.variables)
        losses.append(float(loss))
    held_out_losses += [float(loss_of(model(batch), labels)) for batch, labels in held_out]

# With no Keras model there is no call to see, so neither evaluation nor batch sizes.
print(json.dumps({"steps": {"train": len(losses)}, "losses": losses, "result": held_out_losses}))
