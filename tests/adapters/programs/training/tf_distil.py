"""Distillation over NumPy batches: the teacher runs outside the tape, and accuracy is counted by a metric."""

import json

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
batches = list(zip(np.split((x[:480] / 16).astype("float32"), 15), np.split(y[:480], 15), strict=True))
teacher, student = (
    keras.Sequential([keras.Input((64,)), keras.layers.Dense(width, "relu"), keras.layers.Dense(10)])
    for width in (64, 16)
)
optimizer, accuracy = keras.optimizers.Adam(1e-2), keras.metrics.SparseCategoricalAccuracy()
losses, scores = [], []

for _ in range(2):
    for batch, _ in batches[:10]:
        wanted = tf.nn.softmax(teacher(batch, training=False))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.nn.softmax_cross_entropy_with_logits(wanted, student(batch, training=True))
            )
        optimizer.apply(tape.gradient(loss, student.trainable_variables), student.trainable_variables)
        losses.append(float(loss))
    for batch, labels in batches[10:]:
        scores.append(float(accuracy(labels, student(batch))))

steps = {"train": len(losses), "eval": len(scores)}
print(json.dumps({"steps": steps, "losses": losses, "batch_size": 32, "result": scores}))
