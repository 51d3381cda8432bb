"""What `summarize` costs, beside TensorBoard's histogram and one read pass, against its targets.

Needs torch and tensorboard. Figures are CPU time on one compute thread, the best of interleaved rounds. Only
the second core's is wall time, and needs two idle cores.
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
HALVES = {"  bfloat16": torch.bfloat16, "  float16": torch.float16}
MILLION = 1_000_000
BEYOND_THE_CACHES = 50 * MILLION  # Values.
NOISE = 1.05  # Two timings of the same work may differ by this much.
GPT2_BLOCK = [768 * width for width in (1, 1, 2304, 3, 768, 1, 1, 1, 3072, 4, 3072, 1)]


def weights(size):
    return torch.empty(size).normal_(0, 0.02, generator=torch.Generator().manual_seed(0))


def with_kernel(name, tensor):
    with mock.patch.object(_host, "kernel", name):
        return summarize(tensor)


def with_torch(tensor):
    return _torch_device.Batch(tensor.device, {0: tensor}).result()[0]


def best_times(cases, rounds, clock=time.process_time_ns):
    """Each case's least time, in nanoseconds."""
    times = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            start = clock()
            case()
            times[name].append(clock() - start)
    return {name: min(samples) for name, samples in times.items()}


def time_values(tensors, writer):
    """Nanoseconds a value, for tensors of one size that are read in turn."""

    def each(function, change=lambda tensor: tensor):
        changed = {id(tensor): change(tensor) for tensor in set(tensors)}
        assert function is torch.sum or function(changed[id(first)]).count == len(first), "values were missed"
        return partial(
            lambda inputs: list(map(function, inputs)), [changed[id(tensor)] for tensor in tensors]
        )

    first = tensors[0]
    cases = {READ: each(torch.sum), OURS: each(summarize), "  half of it zeros": each(summarize, torch.relu)}
    cases |= {name: each(summarize, partial(torch.Tensor.to, dtype=dtype)) for name, dtype in HALVES.items()}
    times = {name: spent / len(tensors) for name, spent in best_times(cases, rounds=15).items()}
    times |= best_times({TENSORBOARD: partial(writer.add_histogram, "weights", first, 0)}, rounds=3)
    return {name: spent / len(first) for name, spent in times.items()}


def time_other_paths(tensor):
    cases = {"float64": partial(summarize, tensor.double())}
    if kernel_name() == "avx2":
        cases["portable C"] = partial(with_kernel, "portable", tensor)
    cases["NumPy"] = partial(with_kernel, "numpy", tensor)
    cases["torch, on the CPU"] = partial(with_torch, tensor)
    assert with_torch(tensor)[6:] == with_kernel("numpy", tensor)[6:] == summarize(tensor)[6:]
    return {name: spent / len(tensor) for name, spent in best_times(cases, rounds=3).items()}


def second_core_gain(tensors):
    def on(cores):
        torch.set_num_threads(cores)
        return summarize_later(tensors).result()

    assert on(2) == on(1)
    times = best_times({cores: partial(on, cores) for cores in (2, 1)}, 20, time.perf_counter_ns)
    return times[1] / times[2]


def time_small(count=1000, size=256):
    """Nanoseconds for each of many small parameters."""
    parameters = [torch.nn.Parameter(row.clone()) for row in weights(count * size).view(count, size)]
    return best_times({OURS: lambda: summarize_later(parameters).result()}, rounds=10)[OURS] / count


def memory_status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def print_own_memory(size):
    """Print how far one summary lifts this process's peak resident memory, in bytes, for each type."""
    tensors = [torch.empty(size, dtype=dtype).normal_(0, 0.02) for dtype in (torch.float32, *HALVES.values())]
    for tensor in tensors:
        summarize(tensor[:1])  # Loads the code.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = memory_status("VmRSS")
        summarize(tensor)
        print(memory_status("VmHWM") - before)


def extra_memory(size):
    """Measured in a new process, which has no freed memory to use again unseen."""
    command = [sys.executable, __file__, "--size", str(size), "--memory-only"]
    return list(map(int, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()))


def print_target(what, figures, target, is_met):
    shown = "".join(f"{figure:>15.2f}{' ' if is_met(figure) else '!'}" for figure in figures)
    print(f"{what:30}{shown:48}  {target}: {'met' if all(map(is_met, figures)) else 'MISSED'}")


def report(size):
    from torch.utils.tensorboard import SummaryWriter

    pool = weights(max(size, BEYOND_THE_CACHES))
    large, millions = pool[:size], pool[:BEYOND_THE_CACHES].split(MILLION)
    shapes = {"1 M, cached": [millions[0]] * 10, "1 M, in memory": millions, f"{size / MILLION:g} M": [large]}
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        columns = [time_values(tensors, writer) for tensors in shapes.values()]

    def ratios(slower, faster):
        return [column[slower] / column[faster] for column in columns]

    print(f"{f'ns a value, {kernel_name()} kernel':30}" + "".join(f"{name:>15} " for name in shapes))
    for name in columns[0]:
        print(f"{name:30}" + "".join(f"{column[name]:15.2f} " for column in columns))
    print()
    print_target("x faster than TensorBoard", ratios(TENSORBOARD, OURS), "20 or more", lambda x: x >= 20)
    print_target("x one read pass", ratios(OURS, READ), "3 or less", lambda x: x <= 3)
    for name in HALVES:
        print_target(f"{name.strip()}, x float32", ratios(name, OURS), "no slower", lambda x: x <= NOISE)
    print(f"\n{'':30}{'float32':>15} {'bfloat16':>15} {'float16':>15}")
    if sys.platform == "linux":
        print_target(
            "Extra memory, MB", [each / 1e6 for each in extra_memory(size)], "under 8", lambda x: x < 8
        )
    model = pool[: 7 * sum(GPT2_BLOCK)].split(7 * GPT2_BLOCK)
    print(f"\n{'':30}{'one tensor':>15} {'7 GPT-2 blocks':>15}")
    gains = [second_core_gain([large]), second_core_gain(model)]
    print_target("x faster with a second core", gains, "1.7 or more", lambda x: x >= 1.7)
    others = time_other_paths(large[: 4 * MILLION])
    print("\nOther paths, ns a value: " + "; ".join(f"{name} {spent:.1f}" for name, spent in others.items()))
    print(f"A parameter of 256 values: {time_small() / 1e3:.1f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=25 * MILLION, help="values in the large tensor")
    parser.add_argument("--memory-only", action="store_true", help="print only the extra memory, in bytes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    (print_own_memory if options.memory_only else report)(options.size)


if __name__ == "__main__":
    main()
