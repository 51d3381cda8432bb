"""The PyTorch programs that `overhead.py` measures, as `paired.py` wants them.

They do not know of otel-ml. A tool from `peers/` adds its calls, or a known cost as a control.
"""

import argparse
import gc
import itertools
import sys
import time
from pathlib import Path

import torch
from peers import WARM_UP, tool_named
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformer import BATCH, WORDS, Transformer

EPOCH = 500  # Steps.


def mlp(width, batch):
    layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    model, inputs = nn.Sequential(*layers), torch.randn(EPOCH * batch, 64)
    labels = (inputs @ torch.randn(64, 10)).argmax(1)
    return model, torch.optim.SGD(model.parameters(), 0.01), DataLoader(TensorDataset(inputs, labels), batch)


def transformer(length):
    model, tokens = Transformer(), torch.randint(WORDS, (EPOCH * BATCH, length))
    loader = DataLoader(TensorDataset(tokens, tokens.roll(1, 1) // 2 + tokens // 2), BATCH)
    return model, torch.optim.AdamW(model.parameters(), 1e-4), loader


PROGRAMS = {
    "small": lambda: mlp(128, 80),
    "medium": lambda: mlp(544, 128),
    "transformer": lambda: transformer(28),
}


def cpu_seconds(tool):
    return time.process_time() + tool.cpu_elsewhere()


def own_estimate():
    """The seconds that otel-ml believes it has taken, if the variable has loaded it."""
    cost = sys.modules.get("otel_ml._cost")
    return cost.total() / 1e9 if cost else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("steps", type=int)
    parser.add_argument("tool", nargs="?", default="nothing")
    parser.add_argument("folder", nargs="?", type=Path, help="for the tool's files")
    options = parser.parse_args()

    torch.manual_seed(0)
    (model, optimizer, loader), criterion = PROGRAMS[options.program](), nn.CrossEntropyLoss()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    with tool_named(options.tool)(model, criterion, optimizer, options.folder) as tool:
        for step in range(WARM_UP + options.steps):
            if step == WARM_UP:
                tool.flush()
                gc.collect()  # Or the one that the imports leave nearly due may fall to one side only.
                print("ready", flush=True)
                sys.stdin.readline()
                start, own_start = cpu_seconds(tool), own_estimate()
            with tool.step():
                with tool.phase("data"):
                    inputs, targets = next(batches)
                with tool.phase("forward"):
                    optimizer.zero_grad()
                    loss = criterion(model(inputs), targets.flatten())
                with tool.phase("backward"):
                    loss.backward()
                with tool.phase("optimizer"):
                    optimizer.step()
                tool.log(step, loss)
        tool.flush()
        if recorder := sys.modules.get("otel_ml"):
            recorder.shutdown()  # What exit would do, so that it is counted.
        print(own_estimate() - own_start, cpu_seconds(tool) - start, flush=True)
    tool.check(WARM_UP + options.steps)


if __name__ == "__main__":
    main()
