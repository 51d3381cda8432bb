"""Runs with known contents."""

import numpy as np

from otel_ml.collections import PYTORCH_REGEXES, Collection, CollectionManager, modes
from otel_ml.store.table import StepBlock
from otel_ml.store.writer import RunWriter
from otel_ml.tensors import summarize

MS = 1_000_000
EPOCH = 1_800_000_000 * 10**9
LOSS = 2.3 * 0.985 ** np.arange(200)


def writer(folder, **settings):
    opened = RunWriter(folder, **{"run_id": "digits", "launch": "one", **settings})
    opened.write_collections(CollectionManager({k: Collection(k, v) for k, v in PYTORCH_REGEXES.items()}))
    return opened


def block(mode, durations, phases=(), scalars=(), first_global=0):
    """Steps that follow one another. Times are in milliseconds."""
    durations, steps = np.array(durations) * MS, np.arange(len(durations))
    starts = EPOCH + first_global * 100 * MS + np.cumsum(durations) - durations
    spent = {
        name: np.maximum(np.broadcast_to(time, steps.shape) * MS, -1) for name, time in dict(phases).items()
    }
    series = {
        name: (steps, np.broadcast_to(value, steps.shape) * 1.0) for name, value in dict(scalars).items()
    }
    return StepBlock(
        mode, steps, first_global + steps, starts, durations, np.zeros_like(steps, "u1"), spent, series
    )


def weights(step):
    return np.random.default_rng(0).normal(0, 0.1 + step / 1000, 2000)


def write_training_run(folder):
    """199 train steps of 10 ms and one of 50 with a checkpoint, then 10 eval steps of 2 ms."""
    run = writer(folder)
    phases = {"backward": 4, "forward": 3, "data": 1, "optimizer": -1, "checkpoint": [-1] * 199 + [40]}
    run.append_steps(block(modes.TRAIN, [10] * 199 + [50], phases, {"loss": LOSS, "learning_rate": 0.01}))
    run.append_steps(block(modes.EVAL, [2] * 10, {"forward": 2}, {"loss": np.arange(10.0, 0, -1)}, 200))
    for step in (0, 50, 100, 150):
        tensors = {
            "Net_fc.weight": weights(step),
            "Net_fc.bias": [0.5],
            "gradient/Net_fc.weight": weights(0) / (1 + step),
        }
        summaries = {name: summarize(np.array(value)) for name, value in tensors.items()}
        reductions = {name: {"max": summary.max} for name, summary in summaries.items()}
        run.write_step(modes.TRAIN, step, step, EPOCH, reductions=reductions, summaries=summaries)
    run.close()
    return folder
