"""Resident memory and the step table's size over two million steps: marked by hand, and PyTorch's."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import otel_ml

WARM_UP = 100_000
MOST_GROWTH, MOST_BYTES = 10, 100


def by_hand():
    weights = np.random.default_rng(0).standard_normal(1000)

    def step(number):
        with otel_ml.step():
            with otel_ml.phase("data"):
                pass
            with otel_ml.phase("forward"):
                otel_ml.save_scalar("loss", 1 / (number + 1))
            with otel_ml.phase("backward"):
                otel_ml.save_tensor("weight", weights)
            with otel_ml.phase("optimizer"):
                pass

    return step


def pytorch():
    import torch

    torch.set_num_threads(1)
    model, batch = torch.nn.Linear(4, 1), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(number):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


PROGRAMS = {"by_hand": by_hand, "pytorch": pytorch}


def soak(name, steps):
    resident, process = [], psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        with otel_ml.init(folder, quiet=True):
            step = PROGRAMS[name]()
            for number in range(steps):
                step(number)
                if number >= WARM_UP and number % 10_000 == 0:
                    resident.append(process.memory_info().rss / 1e6)
        assert len(otel_ml.open_run(folder).scalars("loss")[0]) == steps
        table, whole = (
            sum(path.stat().st_size for path in Path(folder).rglob(pattern) if path.is_file()) / steps
            for pattern in ("steps-*.bin", "*")
        )
    growth = max(resident) - resident[0]
    verdict = "met" if growth <= MOST_GROWTH and table <= MOST_BYTES else "MISSED"
    print(f"{name:9}{steps:>11,}{resident[0]:>9.1f}{growth:>+13.1f}{table:>15.1f}{whole:>16.1f}  {verdict}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2_000_000, help=f"more than {WARM_UP:,}")
    parser.add_argument("--only", choices=PROGRAMS)
    arguments = parser.parse_args()
    if arguments.only:
        soak(arguments.only, arguments.steps)
    else:
        print(f"Targets: growth within {MOST_GROWTH} MB, and {MOST_BYTES} bytes a step in the table")
        print(
            f"{'':9}{'steps':>11}{'MB warm':>9}{'most growth':>13}{'table, B/step':>15}{'folder, B/step':>16}"
        )
        sys.stdout.flush()
        for name in PROGRAMS:  # A process each, so that neither has the other's freed memory to grow into.
            subprocess.run(
                [sys.executable, __file__, f"--only={name}", f"--steps={arguments.steps}"], check=True
            )
