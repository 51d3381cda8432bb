"""`otel-ml report` and `compare` on a very long run: `python benchmarks/reporting.py`.

A run of a million steps, with 1,000 tensors summarised every 100, takes 3.8 GB of disk. Times are process CPU
time, in fresh processes.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from otel_ml.collections import PYTORCH_REGEXES, Collection, CollectionManager, modes
from otel_ml.store.notes import UPDATES, Note
from otel_ml.store.table import StepBlock
from otel_ml.store.writer import RunWriter
from otel_ml.tensors import summarize

INTERVAL, BATCH, STEP_TIME = 100, 1000, 20_000_000
LOSS_SPIKE, GRADIENT_SPIKE = 37.25, 1000
# On Linux, ru_maxrss starts from the parent's, and VmHWM does not.
PROGRAM = """
import json, os, re, resource, sys, time
from otel_ml.cli import main
status = main(sys.argv[1:])
if os.path.exists("/proc/self/status"):
    peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
else:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([status, time.process_time(), peak / 1e6]))
"""


def write_run(folder, steps, tensors):
    """The loss spikes on one step, and one gradient on one summarised step."""
    random = np.random.default_rng(0)
    weights = [f"Net_blocks.{number // 5}.linear{number % 5}.weight" for number in range(tensors // 2)]
    stock = [summarize(random.normal(0, size, 4096)) for size in np.geomspace(0.01, 0.03, 64)]
    writer = RunWriter(folder, run_id="benchmark", launch="benchmark")
    writer.limit_size(10**12)  # By default, the oldest data would be deleted.
    writer.write_collections(CollectionManager({k: Collection(k, v) for k, v in PYTORCH_REGEXES.items()}))
    names = [*weights, *(f"gradient/{name}" for name in weights)]
    for first in range(0, steps, BATCH):
        writer.append_steps(block(random, np.arange(first, first + BATCH), spike_at=steps // 3))
        for step in range(first, first + BATCH, INTERVAL):
            summaries = dict(
                zip(names, (stock[i] for i in random.integers(64, size=len(names))), strict=True)
            )
            if step == spiked_step(steps):
                summaries[names[-1]] = summarize(random.normal(0, GRADIENT_SPIKE, 4096))
            writer.write_step(modes.TRAIN, step, step, step * STEP_TIME, summaries=summaries)
            ratios = dict(zip(weights, random.lognormal(-7, 0.3, len(weights)).tolist(), strict=True))
            writer.append_notes([Note(UPDATES, "train", step, step * STEP_TIME, {"ratios": ratios})])
    writer.close()


def spiked_step(steps):
    return steps // 7 // INTERVAL * INTERVAL


def block(random, steps, spike_at):
    shares = {"data": 0.05, "forward": 0.3, "backward": 0.5, "optimizer": 0.1}
    phases = {
        name: (STEP_TIME * share * random.uniform(0.9, 1.1, len(steps))).astype(int)
        for name, share in shares.items()
    }
    loss = np.where(
        steps == spike_at, LOSS_SPIKE, 4 * (steps + 1.0) ** -0.2 * random.uniform(0.9, 1.1, len(steps))
    )
    scalars = {
        "loss": loss,
        "learning_rate": 1e-3 / (1 + steps / 1e5),
        "grad_norm": random.uniform(1, 2, len(steps)),
    }
    durations, flags = sum(phases.values()) + 1_000_000, np.zeros(len(steps), "u1")
    series = {name: (steps, values) for name, values in scalars.items()}
    return StepBlock(modes.TRAIN, steps, steps, steps * STEP_TIME, durations, flags, phases, series)


def measure(*arguments):
    """CPU seconds and peak megabytes."""
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, *map(str, arguments)], text=True)
    status, seconds, peak = json.loads(output.splitlines()[-1])
    assert status == 0, output
    return seconds, peak


def keeps_spikes(page, steps):
    charts = [json.loads(text) for text in re.findall(r'"application/json">(.*?)</script>', page.read_text())]
    tensors = next(chart["tensors"] for chart in charts if "first" in chart)
    return steps // 3 in charts[0]["curves"][0]["steps"] and spiked_step(steps) in tensors[-1]["steps"]


def report(work, figures, target, met):
    print(f"{work:<38} {figures:<32} {target:<14} {'ok' if met else 'MISSED'}", flush=True)


def run(root, steps, tensors):
    seconds = []
    for size in (steps // 10, steps):
        folder, page = root / str(size), root / f"{size}.html"
        if not folder.exists():
            write_run(folder, size, tensors)
        took, peak = measure("report", folder, "--out", page)
        seconds.append(took)
        report(f"report, {size:,} steps", f"{took:.1f} s, {peak:.0f} MB", "under 1 GB", peak < 1000)
        report("  its page", f"{page.stat().st_size / 1e6:.1f} MB", "under 15 MB", page.stat().st_size < 15e6)
        report("  a lone spike of loss and gradient", "", "both kept", keeps_spikes(page, size))
    report(
        "ten times the steps",
        f"{seconds[1] / seconds[0]:.1f}x the time",
        "10x at most",
        seconds[1] <= 10 * seconds[0],
    )
    took, peak = measure("compare", folder, folder)
    report(f"compare, {steps:,} steps with itself", f"{took:.1f} s, {peak:.0f} MB", "under 1 GB", peak < 1000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse those found")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        run(arguments.keep or Path(temporary), arguments.steps, arguments.tensors)


if __name__ == "__main__":
    main()
