"""A Keras model that is loaded and then only serves: by `predict`, by a call, and compiled."""

import json
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

from tests.adapters.programs.marks import component, marked

keras.utils.set_random_seed(0)
keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, activation="relu"), keras.layers.Dense(1)]).save(
    "m.keras"
)
model = keras.models.load_model("m.keras")
graph = tf.function(lambda batch: model(batch, training=False))


@component
def predicted(batch):
    return model.predict(batch, verbose=0)


@component
def called(batch):
    return model(batch)


@component
def compiled(batch):
    return graph(batch)


def score(number):
    return float((predicted, called, compiled)[number % 3](np.full((2, 4), number, "float32"))[0, 0])


answers = [score(number) for number in range(3)]  # To warm up.
with ThreadPoolExecutor(3) as pool:
    answers += pool.map(score, range(27))

calls = dict.fromkeys(["predicted", "called", "compiled"], 10) if marked else {}
print(json.dumps({"steps": {"predict": 30}, "calls": calls, "result": answers}))
