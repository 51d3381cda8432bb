"""The wall time that the defaults add to GPT-2 small. On a GPU that is the cost, not CPU time."""

import statistics
import time
from contextlib import nullcontext

from benchmarks.gpu.checks import Unchecked, expect

TARGET = 1.0  # Percent.
START = 12  # Steps, with the three early summaries that a run has however long it is.


def timed(bench, steps, recorded):
    """The seconds of the start, and of the steps after it up to the last write."""
    with bench.recording() if recorded else nullcontext():
        training = bench.gpt2()
        bench.machine.synchronize()
        began = time.perf_counter()
        losses = training.run(START)
        bench.machine.synchronize()
        started = time.perf_counter()
        losses += training.run(steps)
    bench.machine.synchronize()
    ended = time.perf_counter()
    if recorded:
        bench.recorded(training, losses)  # No target is met by recording less.
    return started - began, ended - started


def added_to_gpt2(bench):
    """Each round runs it bare, recorded, and bare again as a control, in an order that turns."""
    real, options = bench.machine.real, bench.options
    steps, rounds = options.steps or (400 if real else 10), options.rounds or (3 if real else 1)
    timed(bench, 1, recorded=True)  # Loads the kernels, and fills the allocator's cache.
    kinds, results = ["bare", "recorded", "control"], []
    for turn in range(rounds):
        order = kinds[turn % 3 :] + kinds[: turn % 3]
        results.append({kind: timed(bench, steps, kind == "recorded") for kind in order})
    if not real:
        raise Unchecked(
            f"it needs a GPU. The scaled-down model ran, and its {START + steps} steps were recorded"
        )
    added, control = ([100 * (each[kind][1] / each["bare"][1] - 1) for each in results] for kind in kinds[1:])
    step = statistics.median(each["bare"][1] for each in results) / steps
    once = statistics.median(each["recorded"][0] - each["bare"][0] for each in results)
    found = (
        f"{_spread(added)} on {steps} steps of {step * 1e3:.1f} ms, target {TARGET:g}%; "
        f"bare against bare {_spread(control)}; the first {START} steps took {once:+.2f} s"
    )
    expect(statistics.median(added) <= TARGET, found)
    return found


def _spread(percents):
    return f"{statistics.median(percents):+.2f}% ({min(percents):+.2f} to {max(percents):+.2f})"


ALL = {"overhead": added_to_gpt2}
