"""Deep Q-learning in a corridor: act by `predict`, and learn by `train_on_batch` against a target network."""

import json
import random
from collections import Counter, deque

import keras
import numpy as np

keras.utils.set_random_seed(0)
CELLS = 6
states = np.eye(CELLS, dtype="float32")
model = keras.Sequential(
    [keras.Input((CELLS,)), keras.layers.Dense(16, activation="relu"), keras.layers.Dense(2)]
)
model.compile(keras.optimizers.Adam(1e-2), "huber")
target = keras.models.clone_model(model)
memory, steps, losses, cell = deque(maxlen=200), Counter(), [], 0

for frame in range(56):
    if random.random() < 0.5:
        action = random.randrange(2)
    else:
        action = int(model.predict(states[[cell]], verbose=0).argmax())
        steps["predict"] += 1
    after = max(cell + 2 * action - 1, 0)
    done = after == CELLS - 1
    memory.append((cell, action, 1.0 if done else -0.1, after, done))
    cell = 0 if done else after
    if len(memory) > 16:
        cells, actions, rewards, afters, dones = map(np.array, zip(*random.sample(memory, 16), strict=True))
        wanted = model.predict_on_batch(states[cells]).copy()
        wanted[np.arange(16), actions] = rewards + 0.9 * ~dones * target.predict_on_batch(states[afters]).max(
            1
        )
        model.reset_metrics()
        losses.append(float(model.train_on_batch(states[cells], wanted)))
        steps.update(predict=2, train=1)
    if frame % 10 == 0:
        target.set_weights(model.get_weights())

print(
    json.dumps(
        {"steps": steps, "losses": losses, "batch_size": 16, "result": model.get_weights()[-1].tolist()}
    )
)
