"""A user's program that marks its own steps. Every value follows from its step and its rank."""

import os

import numpy as np

import otel_ml

RANK = int(os.environ["RANK"])


@otel_ml.component
def tokenize(text):
    yield from text.split()


@otel_ml.component("answer")
def answer(text):
    return 1 / len(list(tokenize(text)))


weights = otel_ml.Collection("weights", include_regex="weight")
gradients = otel_ml.Collection("gradients", reduction_config=otel_ml.ReductionConfig(["max"], norms=["l1"]))
with otel_ml.init(
    collections=[weights, gradients],
    save_interval=10,
    trace_interval=10,
    hyperparameters={"lr": 0.5, "données": ["é"]},
):
    for step in otel_ml.steps(range(21)):
        with otel_ml.phase("forward"):
            otel_ml.save_scalar("loss", 1 / (step + 1) + RANK)
        with otel_ml.phase("augment"):
            otel_ml.save_scalar("batch_size", 8)
            otel_ml.save_scalar("tokens", 100 + step)
        otel_ml.save_tensor("weight", np.arange(-2, 4, dtype="float32").reshape(2, 3) * step, "weights")
        otel_ml.save_tensor("slope", np.array([-1.0, step, RANK]), "gradients")
    for step in range(3):
        with otel_ml.step(mode="eval"):
            otel_ml.save_scalar("accuracy", step / 4)
    for text in ("a b", "c", ""):
        try:
            with otel_ml.step(mode="predict"):
                answer(text)
        except ZeroDivisionError:
            pass
