"""Save raw weights, gradients and the loss on every step, beside real smdebug's hook.

A 64-128-128-10 MLP with batches of 64. Each tool runs in its own environment, on the same torch, and is
compared with the bare loop there. Process CPU time with every thread counted, up to the last write.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-ml"
PYTHONS = {"smdebug": CACHE / "smdebug" / "bin" / "python", "otel-ml": sys.executable}
PYTHONS["raw only"] = sys.executable
COLLECTIONS = ["weights", "gradients", "losses"]
STEPS, BLOCKS, ROUNDS = 200, 3, 3


def with_smdebug(folder, model, criterion):
    import smdebug.pytorch as smd

    hook = smd.Hook(folder, save_config=smd.SaveConfig(save_interval=1), include_collections=COLLECTIONS)
    hook.register_module(model)
    hook.register_loss(criterion)
    return hook.close


def with_otel_ml(folder, model, criterion, views=None):
    import otel_ml

    otel_ml.init(folder, collections=COLLECTIONS, save_interval=1, views=views, quiet=True)
    return otel_ml.shutdown


def with_raw_only(*arguments):
    """otel-ml, with the histograms and reductions that smdebug does not make dropped by a View."""
    from opentelemetry.sdk.metrics.view import DropAggregation, View

    return with_otel_ml(*arguments, [View(instrument_name="ml.tensor.*", aggregation=DropAggregation())])


def block(attach, steps):
    """Seconds for each step."""
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    criterion, x, y = nn.CrossEntropyLoss(), torch.randn(64, 64), torch.randint(10, (64,))
    with tempfile.TemporaryDirectory() as folder:
        close = attach(folder, model, criterion) if attach else lambda: None
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        start = time.process_time()
        for _ in range(steps):
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
        close()
        seconds = time.process_time() - start
        files = list(Path(folder).glob("events/*/*"))
        assert not attach or (len(files) == steps and min(each.stat().st_size for each in files) > 200_000)
    return seconds / steps


def measure(tool):
    attach = {"smdebug": with_smdebug, "otel-ml": with_otel_ml, "raw only": with_raw_only}[tool]
    block(attach, 5)
    for _ in range(BLOCKS):
        print(block(None, STEPS), block(attach, STEPS))


def compare():
    # smdebug's environment has no torch of its own, and borrows this one's after its own packages.
    borrowing = f"import runpy, sys; sys.path.append({str(Path(torch.__file__).parents[1])!r}); "
    command = borrowing + f"runpy.run_path({__file__!r}, run_name='__main__')"
    quiet = {"OMP_NUM_THREADS": "1", "SMDEBUG_LOG_LEVEL": "off", "AWS_EC2_METADATA_DISABLED": "true"}
    blocks = {tool: [] for tool in PYTHONS}
    for _ in range(ROUNDS):
        for tool, python in PYTHONS.items():
            output = subprocess.check_output([python, "-c", command, tool], env=os.environ | quiet, text=True)
            blocks[tool] += [[1e3 * float(word) for word in line.split()] for line in output.splitlines()]
    added = {tool: statistics.median(on - off for off, on in pairs) for tool, pairs in blocks.items()}
    print(f"{'ms a step':12}{'bare':>8}{'added':>8}")
    for tool, pairs in blocks.items():
        print(f"{tool:12}{statistics.median(off for off, _ in pairs):8.2f}{added[tool]:8.2f}")
    for tool in ("otel-ml", "raw only"):
        print(f"{tool} adds 1/{added['smdebug'] / added[tool]:.1f} of what smdebug adds (target 1/5)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tool", nargs="?", choices=PYTHONS, help="measure just this one, in this environment")
    tool = parser.parse_args().tool
    measure(tool) if tool else compare()
