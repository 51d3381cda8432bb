"""Runs that fill each section of the page."""

import numpy as np

from otel_ml.collections import modes
from otel_ml.store import components
from otel_ml.store.notes import MEMORY, UPDATES, Note
from otel_ml.tensors import summarize
from tests.cli.runs import EPOCH, LOSS, block, weights, writer


def write_full_run(folder, name="fc"):
    """Two ranks and a pipeline. The loss is NaN from step 160. `name` is wherever a user picks one."""
    weight, gradient = f"Net_{name}.weight", f"gradient/Net_{name}.weight"
    ranks = [writer(folder, run_id=name, worker=f"worker_{rank}", num_workers=2) for rank in range(2)]
    scalars = {"loss": np.where(np.arange(200) < 160, LOSS, np.nan), name: np.arange(200)}
    for run, waits in zip(ranks, (6, 1), strict=True):
        run.append_steps(
            block(modes.TRAIN, [10] * 200, {"forward": 3, name: 7 - waits, "wait": waits}, scalars)
        )
    first = ranks[0]
    first.write_hyperparameters({name: name})
    for step in range(0, 200, 25):
        tensors = {
            weight: weights(step),
            gradient: weights(0) * (np.nan if step > 160 else 0.01),
            "Net_out.weight": weights(0),
        }
        summaries = {key: summarize(value) for key, value in tensors.items()}
        first.write_step(modes.TRAIN, step, step, EPOCH, summaries=summaries)
        held = {"resident": 10**9, "accelerators": {name: {"allocated": 10**8}}}
        notes = {UPDATES: {"ratios": {weight: 1e-3}}, MEMORY: held}
        first.append_notes([Note(kind, "train", step, EPOCH, data) for kind, data in notes.items()])
    calls = summarize(np.linspace(0.001, 0.002, 100))
    rows = [components.ComponentStats("serve", each, "predict", 0, calls) for each in ("serve", name)]
    first.write_file(components.file_of("worker_0", "0"), components.encode(rows))
    for run in ranks:
        run.close()
    return folder
