"""Cross-validation: a new recurrent model for each fold, fed by a `PyDataset` on threads."""

import json

import keras
import numpy as np

keras.utils.set_random_seed(0)
words = np.random.randint(1, 20, (192, 6))
labels = (words[:, -1] > 10).astype("float32")


class Batches(keras.utils.PyDataset):
    def __init__(self, rows):
        super().__init__(workers=2)
        self.rows = rows.reshape(-1, 16)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return words[self.rows[index]], labels[self.rows[index]]


scores = []
for held_out in np.split(np.arange(192), 2):
    keras.backend.clear_session()
    model = keras.Sequential(
        [keras.layers.Embedding(20, 4), keras.layers.SimpleRNN(8), keras.layers.Dense(1, "sigmoid")]
    )
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=[keras.metrics.AUC()])
    training = Batches(np.setdiff1d(np.arange(192), held_out))
    model.fit(training, epochs=4, class_weight={0: 1.0, 1: 2.0}, shuffle=False, verbose=0)
    scores.append(model.evaluate(Batches(held_out), verbose=0))

print(json.dumps({"steps": {"train": 48, "eval": 12}, "batch_size": 16, "result": scores}))
