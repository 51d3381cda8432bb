"""A loop written from scratch, whose validation updates a metric and computes no loss."""

import json

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
rows = tf.data.Dataset.from_tensor_slices(((x / 16).astype("float32"), y))
training, held_out = rows.take(320).shuffle(320).batch(32), rows.skip(320).take(128).batch(32)
model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(10)]
)
optimizer, loss_fn = keras.optimizers.SGD(0.3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
accuracy = keras.metrics.SparseCategoricalAccuracy()


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        logits = model(x, training=True)
        loss = loss_fn(y, logits) + sum(model.losses)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    accuracy.update_state(y, logits)
    return loss


@tf.function
def test_step(x, y):
    accuracy.update_state(y, model(x, training=False))


losses, scores, evaluated = [], [], 0
for epoch in range(4):
    losses += [float(train_step(*batch)) for batch in training]
    accuracy.reset_state()
    for batch in held_out:
        test_step(*batch) if epoch % 2 else test_step.python_function(*batch)
        evaluated += 1
    scores.append(float(accuracy.result()))

steps = {"train": len(losses), "eval": evaluated}
print(json.dumps({"steps": steps, "losses": losses, "batch_size": 32, "result": scores}))
