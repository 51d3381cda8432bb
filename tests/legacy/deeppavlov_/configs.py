"""Configs of DeepPavlov's own components, and of a few that do what a test needs."""

import json
import time
from pathlib import Path

from deeppavlov.core.data.dataset_reader import DatasetReader
from deeppavlov.core.models.component import Component
from deeppavlov.core.models.nn_model import NNModel

HERE = __name__
PAIRS = [("A Good film", "yes"), ("A Bad film", "no"), ("GOOD fun", "yes"), ("BAD luck", "no")]


class Reader(DatasetReader):
    def read(self, data_path=None, **options):
        return {"train": PAIRS, "valid": PAIRS[:2], "test": PAIRS[2:]}


class Pause(Component):
    def __init__(self, seconds=0, **options):
        self.seconds = seconds

    def __call__(self, batch):
        if None in batch:
            raise KeyError("theirs")
        time.sleep(self.seconds)
        return batch


class Learner(NNModel):
    def __init__(self, **options):
        super().__init__(save_path=None)

    def __call__(self, batch):
        return ["yes"] * len(batch)

    def train_on_batch(self, x, y):
        return 0.5

    def save(self):
        pass

    def load(self):
        pass


def step(class_name, **options):
    return {"class_name": class_name, "in": ["x"], "out": ["x"], **options}


def pause(**options):
    return step(f"{HERE}:Pause", **options)


def chain(*pipe, **metadata):
    return {"chainer": {"in": ["x"], "out": ["x"], "pipe": list(pipe or [pause()])}, "metadata": metadata}


def trainable(pipe, train, **metadata):
    return {
        "dataset_reader": {"class_name": f"{HERE}:Reader"},
        "dataset_iterator": {"class_name": "data_learning_iterator", "seed": 0},
        "chainer": {"in": ["x"], "in_y": ["y"], "out": ["x"], "pipe": pipe},
        "train": {"metrics": ["accuracy"], **train},
        "metadata": metadata,
    }


def classifier(**metadata):
    def fitted(name, model_class, **options):
        paths = dict.fromkeys(("save_path", "load_path"), str(Path(f"{name}.pkl").resolve()))
        return step("sklearn_component", model_class=f"sklearn.{model_class}", **paths, **options)

    words = "feature_extraction.text:TfidfVectorizer"
    pipe = [
        step("str_lower"),
        fitted("words", words, id="words", fit_on=["x"], infer_method="transform"),
        fitted("labels", "linear_model:LogisticRegression", fit_on=["x", "y"], main=True),
    ]
    return trainable(pipe, {"class_name": "fit_trainer"}, **metadata)


def network(**metadata):
    pipe = [pause(), step(f"{HERE}:Learner", in_y=["y"])]
    train = {"class_name": "nn_trainer", "epochs": 3, "batch_size": 2, "val_every_n_epochs": 1}
    return trainable(pipe, train, **metadata)


def saved(name, config):
    path = Path(f"{name}.json").resolve()
    path.write_text(json.dumps(config))
    return str(path)
