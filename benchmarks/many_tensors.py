"""A PyTorch model with 10,000 parameter tensors: what recording it costs, and what is kept of it."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import otel_ml


def train(layers, steps, folder):
    import torch

    torch.set_num_threads(1)

    class Wide(torch.nn.ModuleList):
        def forward(self, batch):
            return torch.stack([layer(batch) for layer in self]).mean(0)

    torch.manual_seed(0)
    if folder:
        otel_ml.init(folder, quiet=True)
    model, batch = Wide(torch.nn.Linear(8, 8) for _ in range(layers)), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    seconds, began = [], time.process_time()
    for _ in range(steps):
        before = time.process_time()
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        seconds.append(time.process_time() - before)
    otel_ml.shutdown()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    usual = min(seconds)  # Others also pay for the writing of a summarised step.
    print(json.dumps({"all": time.process_time() - began, "usual": usual, "peak": peak, "loss": loss.item()}))


def measure(arguments, folder=""):
    command = [sys.executable, __file__, f"--tensors={arguments.tensors}", f"--steps={arguments.steps}"]
    return json.loads(subprocess.check_output([*command, f"--into={folder}"]))


def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        off, on = measure(arguments), measure(arguments, folder)
        assert on["loss"] == off["loss"]
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        run = otel_ml.open_run(folder)
        names = run.summary_names()
        summarised = len(run.tensor(names[0]).summary_steps())
    extra = on["all"] - off["all"]
    print(f"{arguments.tensors:,} parameters, {arguments.steps} steps; the last loss is bit-identical")
    print(f"the quickest step  {off['usual']:.3f} s off, {on['usual']:.3f} s on")
    print(
        f"summaries          {len(names):,} tensors at {summarised} steps, {extra / summarised:.2f} s a step"
    )
    print(f"peak memory        {off['peak']:,.0f} MB off, {on['peak']:,.0f} MB on")
    print(f"the folder         {size / summarised / 1e6:.1f} MB a summarised step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("--into", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.into is None:
        main(arguments)
    else:
        train(arguments.tensors // 2, arguments.steps, arguments.into)
