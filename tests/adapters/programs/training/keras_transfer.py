"""Transfer learning: train a head on a frozen base, then thaw, recompile and go on, with callbacks."""

import json
from collections import Counter

import keras
from keras import callbacks, layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
digits = load_digits()
x, y = (digits.images[:800, ..., None] / 16).astype("float32"), digits.target[:800]
steps = Counter()


class Count(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        steps["train"] += 1

    def on_test_batch_end(self, batch, logs=None):
        steps["eval"] += 1

    def on_predict_batch_end(self, batch, logs=None):
        steps["predict"] += 1


base = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(8, 3),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Flatten(),
    ],
    name="base",
)
base.trainable = False
images = keras.Input((8, 8, 1))
features = layers.Dropout(0.1)(base(layers.GaussianNoise(0.02)(images), training=False))
model = keras.Model(images, layers.Dense(10)(features))
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
usual = [
    callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    callbacks.ReduceLROnPlateau(patience=1),
    callbacks.ModelCheckpoint("best.keras", save_best_only=True),
    callbacks.CSVLogger("log.csv", append=True),
    Count(),
]

model.compile(keras.optimizers.Adam(1e-2), loss, metrics=["accuracy"])
first = model.fit(x, y, epochs=3, validation_split=0.2, callbacks=usual, verbose=0)

base.trainable = True
model.compile(keras.optimizers.RMSprop(1e-4), loss, metrics=["accuracy"])
model.fit(x, y, initial_epoch=len(first.epoch), epochs=5, validation_split=0.2, callbacks=usual, verbose=0)

best = keras.models.load_model("best.keras")
scores = best.evaluate(x[-160:], y[-160:], callbacks=[Count()], verbose=0)
best.predict(x[:40], callbacks=[Count()], verbose=0)
print(json.dumps({"steps": steps, "batch_size": 32, "phases": ["data", "checkpoint"], "result": scores}))
