"""What `summarize` costs, beside TensorBoard's histogram and one read pass over the same tensor.

Needs torch and tensorboard. Figures are CPU time on one compute thread, the best of interleaved rounds.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from otel_ml.tensors import _host, _torch_device, kernel_name, summarize, summarize_later

READ, TENSORBOARD, OURS = "torch.sum", "TensorBoard add_histogram", "summarize, float32"


def weights(size):
    return torch.empty(size).normal_(0, 0.02, generator=torch.Generator().manual_seed(0))


def with_kernel(name, tensor):
    with mock.patch.object(_host, "kernel", name):
        return summarize(tensor)


def with_torch(tensor):
    return _torch_device.Batch(tensor.device, {0: tensor}).result()[0]


def best_times(cases, rounds):
    """Each case's least CPU time, in nanoseconds."""
    times = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            start = time.process_time_ns()
            case()
            times[name].append(time.process_time_ns() - start)
    return {name: min(samples) for name, samples in times.items()}


def time_large(size, writer):
    tensor = weights(size)
    quick = {
        READ: tensor.sum,
        OURS: partial(summarize, tensor),
        "  half of it zeros": partial(summarize, tensor.relu()),
        "  bfloat16": partial(summarize, tensor.bfloat16()),
        "  float16": partial(summarize, tensor.half()),
    }
    slow = {"  float64": partial(summarize, tensor.double())}
    if kernel_name() == "avx2":
        slow["  portable C"] = partial(with_kernel, "portable", tensor)
    slow["  NumPy path"] = partial(with_kernel, "numpy", tensor)
    slow["  torch path, on the CPU"] = partial(with_torch, tensor)
    for name, case in (quick | slow).items():
        assert name == READ or case().count == size, f"{name} missed values"
    assert with_torch(tensor)[6:] == with_kernel("numpy", tensor)[6:] == summarize(tensor)[6:]
    slow[TENSORBOARD] = partial(writer.add_histogram, "weights", tensor, 0)
    return best_times(quick, rounds=25) | best_times(slow, rounds=3)


def time_small(count=1000, size=256):
    """Nanoseconds for each of many small parameters."""
    parameters = [torch.nn.Parameter(row.clone()) for row in weights(count * size).view(count, size)]
    return best_times({OURS: lambda: summarize_later(parameters).result()}, rounds=10)[OURS] / count


def memory_status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def print_own_memory(size):
    """Print how far one summary lifts this process's peak resident memory, in bytes."""
    tensor = weights(size)
    summarize(tensor[:1])  # Loads the code.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory_status("VmRSS")
    summarize(tensor)
    print(memory_status("VmHWM") - before)


def extra_memory(size):
    """Measured in a new process, which has no freed memory to use again unseen."""
    command = [sys.executable, __file__, "--size", str(size), "--memory-only"]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def report(size):
    from torch.utils.tensorboard import SummaryWriter

    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        times = time_large(size, writer)
    print(f"{size:,} values, {kernel_name()} kernel")
    print(f"{'':28}{'ns a value':>12}{'x torch.sum':>13}{'x faster than TensorBoard':>27}")
    for name, spent in times.items():
        print(f"{name:28}{spent / size:12.2f}{spent / times[READ]:13.1f}{times[TENSORBOARD] / spent:27.1f}")
    print(f"\nFaster than TensorBoard: {times[TENSORBOARD] / times[OURS]:.1f}x (target: 15x or more)")
    print(f"Slower than torch.sum: {times[OURS] / times[READ]:.1f}x (target: 3.5x or less)")
    if sys.platform == "linux":
        print(f"Extra memory: {extra_memory(size) / 1e6:.2f} MB (target: under 8 MB)")
    print(f"A parameter of 256 values: {time_small() / 1e3:.1f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=25_000_000, help="values in the tensor")
    parser.add_argument("--memory-only", action="store_true", help="print only the extra memory, in bytes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    (print_own_memory if options.memory_only else report)(options.size)


if __name__ == "__main__":
    main()
