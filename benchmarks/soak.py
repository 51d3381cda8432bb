"""Resident memory over a million steps that are marked by hand, and over many of PyTorch's."""

import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch

import otel_ml


def by_hand():
    weights = np.random.default_rng(0).standard_normal(1000)

    def step(number):
        with otel_ml.step():
            with otel_ml.phase("forward"):
                otel_ml.save_scalar("loss", 1 / (number + 1))
            with otel_ml.phase("backward"):
                otel_ml.save_tensor("weight", weights)

    return step


def automatic():
    model, batch = torch.nn.Linear(4, 1), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(number):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def soak(make, steps):
    resident = []
    with tempfile.TemporaryDirectory() as folder:
        with otel_ml.init(folder, quiet=True):
            step = make()
            for number in range(steps):
                step(number)
                if (number + 1) % (steps // 10) == 0:
                    resident.append(psutil.Process().memory_info().rss / 1e6)
        assert len(otel_ml.open_run(folder).scalars("loss")[0]) == steps
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    growth = max(resident) - resident[0]
    print(f"{make.__name__:12}{steps:>11,}{resident[0]:>12.1f}{growth:>+13.1f}{size / steps:>14.0f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{'':12}{'steps':>11}{'MB at 10%':>12}{'most growth':>13}{'bytes a step':>14}")
    soak(by_hand, 1_000_000)
    soak(automatic, 1_000_000)
