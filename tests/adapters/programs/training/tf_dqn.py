"""Q-learning with a tape: the model acts by a call, and the targets come from `predict`."""

import json

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [keras.Input((4,)), keras.layers.Dense(16, activation="relu"), keras.layers.Dense(2)]
)
target = keras.models.clone_model(model)
optimizer, huber, losses = keras.optimizers.Adam(1e-2, clipnorm=1.0), keras.losses.Huber(), []

for frame in range(60):
    action = int(tf.argmax(model(tf.random.normal((1, 4)), training=False)[0]))
    if frame % 4 == 3:
        states, afters = np.random.normal(size=(2, 16, 4)).astype("float32")
        wanted = states[:, action] + 0.5 * target.predict(afters, verbose=0).max(1)
        with tf.GradientTape() as tape:
            loss = huber(wanted, model(states)[:, action])
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        losses.append(float(loss))

steps = {"train": len(losses), "predict": 60 + len(losses)}
print(
    json.dumps(
        {"steps": steps, "losses": losses, "batch_size": 16, "result": model.get_weights()[-1].tolist()}
    )
)
