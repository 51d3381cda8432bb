"""`otel-ml show` on simulated runs of many ranks: its CPU time and peak memory.

Each rank has 10,000 steps of 0.2 s, written every 4 s. GPT-2 small's 148 parameters and their gradients are
summarised every 400 steps: by the first rank as under DDP, or with `--sharded` by each as under FSDP2.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from volume import SHAPES

from otel_ml import CollectionManager, modes, summarize
from otel_ml.store import notes
from otel_ml.store.fingerprints import Roster, spell
from otel_ml.store.table import StepBlock
from otel_ml.store.writer import RunWriter
from otel_ml.tensors.shards import Shard

STEPS, ROWS, INTERVAL = 10_000, 20, 400
PHASES = {"data": 5e6, "forward": 60e6, "backward": 110e6, "optimizer": 15e6, "wait": 8e6, "other": 2e6}
WEIGHTS = [f"GPT2_{name}" for name in SHAPES]
NAMES = [*WEIGHTS, *(f"gradient/{name}" for name in WEIGHTS)]
SIZE = 4096
# On Linux, ru_maxrss starts from the parent's, and VmHWM does not.
PROGRAM = """
import re, sys, time
from otel_ml.cli import main
started = time.process_time()
assert main(sys.argv[1:]) == 0
print(time.process_time() - started, re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def write_rank(folder, rank, ranks, sharded):
    random = np.random.default_rng(rank)
    writer = RunWriter(folder, run_id="simulated", launch="one", worker=f"worker_{rank}", num_workers=ranks)
    collections = CollectionManager()
    for name, regex in {
        "weights": "^GPT2.*weight",
        "biases": "^GPT2.*bias",
        "gradients": "^gradient",
    }.items():
        collections.add(name)
        collections.get(name).include(regex)
    writer.write_collections(collections)

    steps = np.arange(STEPS)
    phases = {
        name: (mean * random.uniform(0.9, 1.1, STEPS)).astype(np.int64) for name, mean in PHASES.items()
    }
    phases["data"] *= 9 if rank == ranks // 3 else 1
    durations = sum(phases.values())
    fixed = steps, steps, np.cumsum(durations), durations, np.zeros(STEPS, np.uint8)
    scalars = {name: random.random(STEPS) for name in ("loss", "learning_rate", "batch_size", "tokens")}
    for rows in (slice(first, first + ROWS) for first in range(0, STEPS, ROWS)):
        spent = {name: column[rows] for name, column in phases.items()}
        points = {name: (steps[rows], values[rows]) for name, values in scalars.items()}
        writer.append_steps(StepBlock(modes.TRAIN, *(column[rows] for column in fixed), spent, points))

    summary = summarize(random.normal(0, 0.02, SIZE))
    reductions = {op: getattr(summary, op) for op in ("min", "max", "mean", "std", "l2")}
    names = NAMES if sharded or not rank else []
    tensors = {
        "tensors": {"loss_output_0": np.ones(())},
        "summaries": dict.fromkeys(names, summary),
        "shapes": dict.fromkeys(names, (SIZE,)),
        "reductions": dict.fromkeys(names, reductions),
        "shards": dict.fromkeys(names * sharded, Shard((SIZE * ranks,), str(rank), (SIZE * rank,))),
    }
    roster = Roster(tuple(WEIGHTS), 0, "crc32c")
    found = [notes.Note(notes.ROSTER, "train", 0, 0, roster.note())]
    for step in range(0, STEPS, INTERVAL):
        writer.write_step(modes.TRAIN, step, step, 0, **tensors)
        data = {"roster": roster.key, "hashes": spell([step] * len(WEIGHTS))}
        found.append(notes.Note(notes.FINGERPRINT, "train", step, 0, data))
    if not sharded:
        writer.append_notes(found)
    writer.close()


def show(folder, ranks, flags):
    """CPU seconds, and megabytes at the peak."""
    command = [sys.executable, "-c", PROGRAM, "show", folder, *flags]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "c_attn.weight" in output and f"worker_{ranks // 3}" in output
    seconds, kilobytes = map(float, output.split()[-2:])
    return seconds, kilobytes / 1e3


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--sharded", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    many, few, flags = options.ranks, options.ranks // 4, ["--json"] * options.json
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        for ranks in (few, many):
            for rank in range(ranks):
                write_rank(f"{folder}/{ranks}", rank, ranks, options.sharded)
        # The small run is shown four times meanwhile, so that whatever slows the machine slows both.
        large = pool.submit(show, f"{folder}/{many}", many, flags)
        small = np.mean([show(f"{folder}/{few}", few, flags) for _ in range(4)], axis=0)
        for ranks, (seconds, megabytes) in ((few, small), (many, large.result())):
            each = 1000 * seconds / ranks
            print(f"{ranks:5} ranks {seconds:6.1f} s {each:6.1f} ms a rank {megabytes:6.0f} MB")


if __name__ == "__main__":
    main()
