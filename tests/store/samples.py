"""Small runs to test with."""

import numpy as np

from otel_ml.collections import Collection, CollectionManager, modes
from otel_ml.store.table import StepBlock
from otel_ml.store.writer import RunWriter
from otel_ml.tensors import summarize

PHASES = ("data", "forward", "backward", "optimizer", "checkpoint", "other")
EPOCH = 1_800_000_000 * 10**9


def new_writer(path, launch="launch", **settings):
    return RunWriter(path, run_id="run", launch=launch, **settings)


def weights(step):
    return np.arange(-5, 7, dtype=np.float32).reshape(3, 4) + step


def block(steps, mode=modes.TRAIN, first_global=0):
    steps = np.array(steps, np.int64)
    return StepBlock(
        mode,
        steps,
        steps + first_global,
        EPOCH + steps * 10**7,
        steps + 10**7,
        (steps % 3).astype(np.uint8),
        {phase: steps + 1000 * number for number, phase in enumerate(PHASES)},
        {"loss": (steps, 1 / (1 + steps))},
    )


def write_step(writer, step):
    writer.write_step(
        modes.TRAIN,
        step,
        step,
        EPOCH + step,
        tensors={"loss": np.array(step / 2), "weight": weights(step)},
        reductions={"gradient": {"min": -step, "abs_mean": step}},
        shapes={"gradient": (3, 4)},
        summaries={"gradient": summarize(weights(step))},
    )
    writer.append_steps(block([step]))


def write_run(path, steps=3, finished=True, **settings):
    writer = new_writer(path, **settings)
    writer.write_collections(CollectionManager({"weights": Collection("weights", "weight")}))
    writer.write_hyperparameters({"lr": 0.1})
    for step in range(steps):
        write_step(writer, step)
        writer.append_line("spans", f'{{"step": {step}}}')
    writer.close(finished)
    return writer


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
