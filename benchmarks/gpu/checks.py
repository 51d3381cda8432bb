"""The checks. Each returns what it found, or raises."""

import itertools
import json
import logging
import math
import re
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from logging.handlers import BufferingHandler
from unittest import mock

import numpy as np
import torch
from torch.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

import otel_ml
from benchmarks.gpu import machines, programs
from otel_ml.tensors import _torch_device, _torch_packs, _torch_private, summarize_later

PHASES = ("forward", "backward", "optimizer")
_FAULT = re.compile("internal error|not recorded|not saved|lack their values")


class Unchecked(Exception):
    """This machine cannot make the check."""


class Bench:
    def __init__(self, machine, options, folder):
        self.machine, self.options = machine, options
        self._folders = (folder / f"run-{number}" for number in itertools.count())
        self.folder = None  # Of the latest run.

    def gpt2(self):
        return programs.gpt2(self.machine, self.options.batch)

    @contextmanager
    def recording(self):
        """otel-ml keeps its errors from the program, and warns. Here they fail the check."""
        self.folder, said = next(self._folders), BufferingHandler(1000)
        said.setLevel(logging.WARNING)
        logging.getLogger("otel_ml").addHandler(said)
        try:
            with otel_ml.init(out_dir=self.folder, quiet=True):
                yield
        finally:
            logging.getLogger("otel_ml").removeHandler(said)
        faults = [text for each in said.buffer if _FAULT.search(text := each.getMessage())]
        expect(not faults, "; ".join(faults))

    def recorded(self, training, losses):
        """The latest run, once it is seen to have every loss, and the summary of every gradient."""
        run = otel_ml.open_run(self.folder)
        expect(run.scalars("loss")[1].tolist() == [each.item() for each in losses], "the losses differ")
        sizes = sorted(each.numel() for each in training.model.parameters())
        summaries = [
            run.tensor(name).summary(2, mode="train") for name in run.tensor_names(collection="gradients")
        ]
        expect(sorted(each.count for each in summaries) == sizes, "gradients are missing")
        return run


def expect(condition, otherwise):
    if not condition:
        raise AssertionError(otherwise)


class Operations(TorchDispatchMode):
    """Counts those that launch work, otel-ml's among them."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and function.namespace == "aten":
            self.counts[str(function)] += 1
        return function(*args, **kwargs or {})

    @contextmanager
    def counting(self):
        with mock.patch.object(_torch_private, "_GUARDS", ()), self:
            yield


# Syncs


def no_sync(bench):
    forbidding = bench.machine.forbidding_syncs
    with forbidding():
        try:
            torch.ones(1, device=bench.machine.device).item()
        except RuntimeError:
            pass
        else:
            raise Unchecked("a planted sync was not noticed")
    training = bench.gpt2()
    try:
        with forbidding():
            training.run(2)
    except RuntimeError as error:
        if "synchronizing" in str(error):
            raise Unchecked("on this torch, the program syncs by itself") from error
        raise
    launches = mock.patch.object(_torch_device, "_launch", wraps=_torch_device._launch)
    with launches as launched, bench.recording():
        training = bench.gpt2()
        with forbidding():
            losses = training.run(14)
    expect(launched.called, "tensors were not summarised on the device")
    tensors = len(bench.recorded(training, losses).tensor_names(collection="gradients"))
    return f"none in 14 steps of GPT-2, nor in the summaries of its {tensors} weights and gradients"


def host_runs_ahead(bench):
    """A wait for an event is no sync to `set_sync_debug_mode`."""
    with bench.recording():
        training = programs.mlp(bench.machine, scaled=True)
        losses = training.run(12)
        for _ in range(2):  # The first time, the driver may wait as it pins more memory.
            with bench.machine.held_up() as still_busy:
                losses += training.run(4)
                ahead = still_busy()
            losses += training.run(2)
    expect(ahead, "the host waited for the device")
    bench.recorded(training, losses)
    return "4 steps under a loss scaler were queued while the device was held up"


# Phases


def phases_agree(bench):
    """Each lasts no less than the profiler's work in it, and no more than the device spent on its call."""
    steps, first = 9, 3
    with bench.recording():
        training = bench.gpt2()
        losses = training.run(first)
        with profile(activities=bench.machine.activities) as profiler:
            losses += training.run(steps - first, lambda name: record_function(f"around {name}"))
            bench.machine.synchronize()
    recorded = bench.recorded(training, losses).step_table("train").phases
    profiler.export_chrome_trace(str(path := bench.folder / "trace.json"))
    events = [each for each in json.loads(path.read_text())["traceEvents"] if each.get("ph") == "X"]
    if not (work := _work_in(events, bench.machine.real)):
        raise Unchecked("the profiler saw no kernel: it needs CUPTI")
    found = []
    for phase in PHASES:
        least = sum(_busy(work, *each) for each in _regions(events, phase))
        most = sum(
            _reached(work, end) - _reached(work, start) for start, end in _regions(events, f"around {phase}")
        )
        ours = recorded[phase][first:].sum() / 1e3
        mean = [f"{each / 1e3 / (steps - first):.2f}" for each in (ours, least, most)]
        found.append("{} {} ms (profiler {} to {})".format(phase, *mean))
        slack = 0.02 * ours + 100 * (steps - first)
        expect(least > 0 and least - slack <= ours <= most + slack, found[-1])
    return ", ".join(found)


def _work_in(events, on_gpu):
    """When each piece of work was launched, began and ended, in microseconds."""
    if not on_gpu:
        return [(e["ts"], e["ts"], e["ts"] + e["dur"]) for e in events if e.get("cat") == "cpu_op"]
    calls = (each for each in events if each.get("cat") in ("cuda_runtime", "cuda_driver"))
    launched = {each["args"].get("correlation"): each["ts"] for each in calls}
    kernels = (each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
    return [
        (launched[each["args"]["correlation"]], each["ts"], each["ts"] + each["dur"])
        for each in kernels
        if each["args"].get("correlation") in launched
    ]


def _regions(events, name):
    own = (each for each in events if each.get("cat") == "user_annotation" and each["name"] == name)
    return [(each["ts"], each["ts"] + each["dur"]) for each in own]


def _busy(work, start, end):
    own = [each for each in work if start <= each[0] <= end]
    return max(each[2] for each in own) - min(each[1] for each in own) if own else 0


def _reached(work, at):
    """When the device had done all that was launched by then."""
    return max([at, *(end for launched, _, end in work if launched < at)])


# Summaries


def exact_buckets(bench):
    generator = torch.Generator().manual_seed(0)
    bounds = torch.exp2(torch.arange(-149 * 8, 128 * 8, dtype=torch.float64) / 8).float().view(torch.int32)
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    many = 3 * _torch_packs.PACK_SIZE + 5 if bench.machine.real else 50_000
    normal = partial(torch.randn, generator=generator)
    tensors = [
        (bounds[:, None] + torch.arange(-2, 3, dtype=torch.int32)).view(torch.float32),
        halves.view(torch.float16),
        halves.view(torch.bfloat16),
        torch.randint(-(2**31), 2**31, (many,), generator=generator).to(torch.int32).view(torch.float32),
        normal(many).relu() * 1e-3,
        normal(300, 7, dtype=torch.float64).t(),
        torch.arange(-500, 500),
        *(normal(size) + 1000 for size in range(1, 100)),
    ]
    moved = [each.to(bench.machine.device) for each in tensors]
    for deterministic in (False, True):  # Torch then counts with other kernels.
        torch.use_deterministic_algorithms(deterministic)
        try:
            summaries = summarize_later(moved).result()
        finally:
            torch.use_deterministic_algorithms(False)
        for number, (summary, tensor) in enumerate(zip(summaries, tensors, strict=True)):
            expect(_is_exact(summary, tensor.double().flatten().numpy()), f"tensor {number}: {summary}")
    return f"{sum(each.numel() for each in tensors):,} values, with every 16-bit float and float32 bound"


def _is_exact(summary, values):
    finite = values[np.isfinite(values)]
    counts = (finite.min(), finite.max(), (finite == 0).sum(), np.isnan(values).sum(), np.isinf(values).sum())
    return (
        (summary.min, summary.max, summary.zero_count, summary.nan_count, summary.inf_count) == counts
        and tuple(summary.positive) == _buckets(finite[finite > 0])
        and tuple(summary.negative) == _buckets(-finite[finite < 0])
        and math.isclose(summary.mean, finite.mean(), rel_tol=1e-12, abs_tol=1e-9 * finite.std())
        and math.isclose(summary.std, finite.std(), rel_tol=1e-9)
    )


def _buckets(magnitudes):
    """By comparison with the bounds, as the specification defines them."""
    if not magnitudes.size:
        return 0, ()
    fractions, exponents = np.frexp(magnitudes)
    indices = 8 * (exponents - 1) + np.searchsorted(2 ** (np.arange(8) / 8), 2 * fractions) - 1
    return indices.min(), tuple(np.bincount(indices - indices.min()).tolist())


def launches_do_not_grow(bench):
    values, counts = torch.randn(100_003, device=bench.machine.device), {}
    for number in (10, 300):
        tensors, operations = values.tensor_split(number), Operations()
        with operations.counting():
            summarize_later(tensors)
        counts[number] = operations.counts.total()
    expect(0 < counts[300] <= counts[10], f"operations by the number of tensors: {counts}")
    return f"{counts[10]} operations for 10 tensors, and {counts[300]} for 300"


def little_memory(bench):
    if not bench.machine.real:
        raise Unchecked("it needs CUDA's allocator")
    weights = list(bench.gpt2().model.parameters())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    summarize_later(weights).result()
    extra = torch.cuda.max_memory_allocated() - before
    found = f"{extra / 2**20:.0f} MiB to summarise GPT-2's weights"
    expect(extra < 256 * 2**20, found)
    return found


# Graphs and compilers


def graphs_unharmed(bench):
    """A whole step is captured: as it stands, and marked by hand with values saved in it."""

    def replayed(marked):
        training, operations, losses = programs.mlp(bench.machine), Operations(), []
        batch = next(iter(training.batches(1)))

        def work():
            with otel_ml.step() if marked else nullcontext():
                losses.append(training.step(batch))
                if marked:
                    otel_ml.save_scalar("again", losses[-1])
                    otel_ml.save_tensor("inputs", batch[0])

        replay = bench.machine.capture(work, operations.counting())
        for _ in range(5):
            replay()
        work()
        around = [*losses[: machines.WARM_UP], losses[-1]]
        return operations.counts, _weights(training), [each.item() for each in around]

    captured, weights, _ = replayed(marked=False)
    for marked in (False, True):
        with bench.recording():
            ours, our_weights, losses = replayed(marked)
        expect(ours == captured, f"the graph gained {dict(ours - captured)}")
        expect(torch.equal(our_weights, weights), "the weights differ")
        recorded = otel_ml.open_run(bench.folder).scalars("loss")[1].tolist()
        expect(recorded == losses, f"the steps around the graph have the losses {recorded}")
    return f"the same {captured.total()} operations were captured, and replays gave the same weights"


def compiled_unharmed(bench):
    from torch._dynamo.utils import counters

    def compiled(compiler):
        torch.compiler.reset()
        counters.clear()
        training = programs.mlp(bench.machine, compiler=compiler)
        losses = training.run(12)
        breaks, skips = sum(counters["graph_break"].values()), counters["inductor"]["cudagraph_skips"]
        return (
            training,
            losses,
            {"graphs": counters["stats"]["unique_graphs"], "breaks": breaks, "skips": skips},
        )

    for name, compiler in bench.machine.compilers.items():
        try:
            bare, _, counts = compiled(compiler)
        except Exception as error:
            raise Unchecked(f"{name} fails here without otel-ml: {str(error)[:200]!r}") from error
        with bench.recording():
            training, losses, ours = compiled(compiler)
        expect(ours == counts and counts["graphs"], f"{name}: {ours}, and without otel-ml {counts}")
        expect(torch.equal(_weights(training), _weights(bare)), f"{name}: the weights differ")
        bench.recorded(training, losses)
    return f"the same graphs, breaks and weights under {' and '.join(bench.machine.compilers)}"


def _weights(training):
    return torch.cat([each.detach().flatten() for each in training.model.parameters()])


ALL = {
    "no sync": no_sync,
    "the host runs ahead": host_runs_ahead,
    "phases": phases_agree,
    "exact buckets": exact_buckets,
    "launches": launches_do_not_grow,
    "memory": little_memory,
    "CUDA graphs": graphs_unharmed,
    "compiled models": compiled_unharmed,
}
