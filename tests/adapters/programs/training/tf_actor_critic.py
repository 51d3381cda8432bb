"""Actor and critic in one model: a whole episode under one eager tape, then one update."""

import json

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
CELLS = 4
state = keras.Input((CELLS,))
common = keras.layers.Dense(16, activation="relu")(state)
model = keras.Model(
    state, [keras.layers.Dense(2, activation="softmax")(common), keras.layers.Dense(1)(common)]
)
optimizer, huber, losses = keras.optimizers.Adam(0.01), keras.losses.Huber(), []

for _ in range(12):
    cell, history = 0, []
    with tf.GradientTape() as tape:
        while cell < CELLS - 1 and len(history) < 8:
            chances, value = model(tf.one_hot([cell], CELLS))
            action = int(np.random.random() < chances[0, 1])
            history.append((tf.math.log(chances[0, action]), value[0]))
            cell = max(cell + 2 * action - 1, 0)
        loss = 0.0
        for ago, (log_chance, value) in enumerate(reversed(history)):
            gain = 0.9**ago * (cell == CELLS - 1)
            loss += huber(tf.constant([gain]), value) - log_chance * tf.stop_gradient(gain - value[0])
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    losses.append(float(loss))

print(
    json.dumps(
        {
            "steps": {"train": len(losses)},
            "losses": losses,
            "phases": ["forward", "backward", "optimizer"],
            "result": model.get_weights()[-1].tolist(),
        }
    )
)
