"""How often `otel-ml compare` is right: `python benchmarks/comparing.py`.

Real programs are recorded again and again, unchanged and with a slowdown planted, while other processes keep
the cores busy in every second round. Each unchanged run is then compared with every other run of its program.
"""

import argparse
import contextlib
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import otel_ml
from otel_ml.cli.comparing import timing
from otel_ml.cli.contents import Contents

LIMIT = 0.05
MATRIX = np.random.default_rng(0).normal(size=(200, 200))


def compute(repeats):
    for _ in range(repeats):
        MATRIX @ MATRIX


def training(plant, rows=128, steps=150):
    """Bound by the CPU, so that the machine's state shows in full."""
    torch.manual_seed(0)
    width = 640 if plant == "a wider model" else 384
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )
    optimizer = torch.optim.Adam(model.parameters())
    inputs, labels = torch.randn(rows, 64), torch.randint(10, (rows,))
    if plant == "more work in forward":
        model[2].register_forward_hook(lambda *_: compute(4))

    def load(step):
        if plant == "2 ms in data":
            time.sleep(0.002)
        if plant == "30 ms in every tenth data" and step % 10 == 0:
            time.sleep(0.03)
        return inputs

    for batch in torch.utils.data.DataLoader(range(steps), batch_size=None, collate_fn=load):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()


def long_steps(plant):
    """Its phases are longer than the scheduler's turns, so none escapes the load."""
    training(plant, rows=2048, steps=25)


def waiting(plant):
    """Steady, as a step on an accelerator is."""
    backward = {"10% of a step in backward": 0.0075}.get(plant, 0.006)
    scale = 1.2 if plant == "20% in every phase" else 1
    for _ in otel_ml.steps(range(50)):
        for name, seconds in (("forward", 0.005), ("backward", backward), ("optimizer", 0.004)):
            with otel_ml.phase(name):
                time.sleep(seconds * scale)


def serving(plant):
    for request in range(100):
        with otel_ml.component("serve"):
            with otel_ml.component("tokenize"):
                compute(2)
            with otel_ml.component("fetch"):
                is_late = plant == "40 ms in every tenth fetch" and request % 10 == 0
                time.sleep(0.04 if is_late else 0.0052 if plant == "30% in fetch" else 0.004)
            with otel_ml.component("model"):
                compute(12 if plant == "twice the work in model" else 6)


# Each program's plants, with the part that must be named.
PLANTS = {
    training: {
        "2 ms in data": "data",
        "30 ms in every tenth data": "data",
        "more work in forward": "forward",
    },
    long_steps: {"a wider model": "backward"},
    waiting: {"10% of a step in backward": "backward", "20% in every phase": "forward"},
    serving: {
        "30% in fetch": "fetch",
        "40 ms in every tenth fetch": "fetch",
        "twice the work in model": "model",
    },
}


@contextlib.contextmanager
def busy(processes):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(processes)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def record(root, rounds, spinners):
    for number in range(rounds):
        with busy(spinners * (number % 2)):
            for program, plants in PLANTS.items():
                for plant in ("unchanged", *plants):
                    folder = root / program.__name__ / plant / str(number)
                    if not folder.exists():
                        with otel_ml.init(folder):
                            program(plant)


def judge(first, second):
    """The parts that fail the limit, and the ratio of the whole's mean times."""
    steps, calls = [*timing.of_steps(first, second)], [*timing.of_components(first, second)]
    whole = steps[0].step if steps else calls[0]
    slower = [change for change in calls if change.share > LIMIT]
    if steps and whole.share > LIMIT:
        slower = [change for change in steps[0].phases if change.is_slower]
    return {change.name for change in slower}, whole.after / whole.before


def report(root):
    print(f"{'':40}{'pairs':>6}{'flagged':>9}{'by the mean':>13}  mean time, B over A")
    for program, plants in PLANTS.items():
        runs = {
            plant: [
                Contents(str(folder), None) for folder in sorted((root / program.__name__ / plant).iterdir())
            ]
            for plant in ("unchanged", *plants)
        }
        for plant, own in runs.items():
            pairs = [(a, b) for a, b in itertools.product(runs["unchanged"], own) if a is not b]
            named, ratios = zip(*itertools.starmap(judge, pairs), strict=True)
            flagged = np.mean([plants[plant] in names if plant in plants else bool(names) for names in named])
            naive = np.mean(np.array(ratios) > 1 + LIMIT)
            title, spread = f"{program.__name__}, {plant}", f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{title:40}{len(pairs):6}{flagged:9.0%}{naive:13.0%}  {spread}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument(
        "--spinners", type=int, default=os.cpu_count(), help="the processes that make the load"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse those found")
    arguments = parser.parse_args()
    os.environ["OTEL_ML_QUIET"] = "true"
    logging.disable()  # The rules see the plants too.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.keep or Path(temporary)
        record(root, arguments.rounds, arguments.spinners)
        report(root)


if __name__ == "__main__":
    main()
