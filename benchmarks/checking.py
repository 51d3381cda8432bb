"""How the time and memory of `otel-ml check` grow, up to a million steps with 1,000 tensors every 100.

    python benchmarks/checking.py [--steps N] [--tensors N]

The largest run takes about 1 GB of the temporary folder. A NaN is planted in each run's last steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import numpy as np

from otel_ml.collections import modes
from otel_ml.store import summaries
from otel_ml.store.notes import Note
from otel_ml.store.table import StepBlock
from otel_ml.store.writer import RunWriter
from otel_ml.tensors import summarize

INTERVAL, MILLISECOND = 100, 1_000_000


def write(folder, steps, tensors):
    """As the recorder does, but for the event files, which `check` does not read in a run of ours."""
    random = np.random.default_rng(0)
    writer = RunWriter(folder, run_id="long", launch="one")
    weights = [f"Net_layer{each}.weight" for each in range(tensors // 2)]
    names = weights + [f"gradient/{name}" for name in weights]
    variants = [dict.fromkeys(names, summarize(random.uniform(0.05, 0.1, 200))) for _ in range(2)]
    updates = {"ratios": dict.fromkeys(weights, 0.00123)}
    for first in range(0, steps, INTERVAL):
        numbers = first + np.arange(INTERVAL)
        phases = {name: random.integers(2, 4, INTERVAL) * MILLISECOND for name in ("forward", "backward")}
        phases["data"] = np.full(INTERVAL, MILLISECOND)
        loss = (0.2 + 2 / (1 + numbers / 1000)) * random.lognormal(0, 0.1, INTERVAL)
        loss[numbers >= steps - 7] = np.nan
        scalars = {"loss": (numbers, loss), "learning_rate": (numbers, np.full(INTERVAL, 1e-3))}
        times = numbers * 10 * MILLISECOND + 1, sum(phases.values()), np.zeros(INTERVAL, "u1")
        writer.append_steps(StepBlock(modes.TRAIN, numbers, numbers, *times, phases, scalars))
        writer.append_notes([Note("updates", "train", first, first, updates)])
        frame = summaries.encode(modes.TRAIN, (first, first, 0), variants[first // INTERVAL % 2], {})
        writer._append("summaries", frame)
    writer.close()


def measure(folder):
    """The findings, seconds of processor time, and megabytes at the peak."""
    command = [sys.executable, "-m", "otel_ml", "check", folder, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        document = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return document["findings"], usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--tensors", type=int, default=1000)
    arguments = parser.parse_args()
    print(f"{'steps':>10} {'seconds':>8} {'µs a step':>10} {'peak MB':>8}")
    for steps in (arguments.steps // 100, arguments.steps // 10, arguments.steps):
        with tempfile.TemporaryDirectory() as folder:
            write(folder, steps, arguments.tensors)
            findings, seconds, megabytes = measure(folder)
        if [(each["rule"], each["step"]) for each in findings] != [("non_finite", steps - 7)]:
            sys.exit(f"the wrong findings: {findings}")
        print(f"{steps:10,} {seconds:8.1f} {seconds / steps * 1e6:10.1f} {megabytes:8.0f}", flush=True)


if __name__ == "__main__":
    main()
