"""What the checks need of a device: a real GPU, or CPU tensors that otel-ml takes for an accelerator's."""

import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import ClassVar
from unittest import mock

import torch
from torch.profiler import ProfilerActivity

from otel_ml.adapters.pytorch import devices
from otel_ml.tensors import _host, _summarize


class Gpu:
    real = True
    activities = (ProfilerActivity.CPU, ProfilerActivity.CUDA)
    compilers: ClassVar = {"inductor": {}, "reduce-overhead": {"mode": "reduce-overhead"}}
    in_use = nullcontext

    def __init__(self):
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.device)
        self.synchronize = torch.cuda.synchronize
        self.half = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16

    @contextmanager
    def forbidding_syncs(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    @contextmanager
    def held_up(self):
        """Gives a function that says whether the device is still busy with what came before the block."""
        torch.cuda._sleep(4 * 10**9)  # Cycles: two seconds or more.
        free = torch.cuda.Event()
        free.record()
        yield lambda: not free.query()
        self.synchronize()

    def capture(self, work, within):
        """Warm `work` up, capture it `within` a context, and return what replays it."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP):
                work()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), within:
            work()
        return graph.replay


WARM_UP = 2  # So that the step that is captured is one of those that are summarised.


class Simulation:
    """A queue of work that runs behind the host. Tensors are computed at once, but said to be later."""

    real = False
    name = "No GPU: CPU tensors stand in for a device's, and the models are scaled down"
    device, half = torch.device("cpu"), None
    activities = (ProfilerActivity.CPU,)
    compilers: ClassVar = {"aot_eager": {"backend": "aot_eager"}}
    cannot_show = (
        "a sync inside torch or the driver, as set_sync_debug_mode would",
        "that CUDA events agree with the profiler's kernels",
        "that CUDA kernels give the same buckets, or how much memory they take",
        "that a real CUDA graph, or Inductor's, is unharmed",
        "what otel-ml adds to GPT-2 small",
    )

    def __init__(self):
        self.free_at, self.waits, self.capturing = 0, 0, False
        self.held = False  # No event that is recorded meanwhile is passed, until this is cleared.

    def launch(self, seconds):
        self.free_at = max(self.free_at, time.perf_counter()) + seconds

    def synchronize(self):
        time.sleep(max(self.free_at - time.perf_counter(), 0))

    @contextmanager
    def in_use(self):
        wait = devices.Clock.wait

        def counted(clock, moment):
            self.waits += not moment.passed()
            wait(clock, moment)

        with ExitStack() as stack:
            for owner, name, value in (
                (torch.cpu, "Event", partial(_Event, self)),
                (torch.cpu, "is_current_stream_capturing", lambda: self.capturing),
                (devices, "_WITH_EVENTS", ("cpu",)),
                (devices, "on_host", lambda tensor: False),
                (devices.Clock, "wait", counted),
                (_summarize, "_is_on_device", torch.is_tensor),
                (_host, "kernel", "numpy"),  # The others would read a CPU tensor in passing.
            ):
                stack.enter_context(mock.patch.object(owner, name, value, create=owner is torch.cpu))
            yield self

    @contextmanager
    def forbidding_syncs(self):
        """Outside torch, only a tensor that was sent to the host without blocking may be read."""
        move = torch.Tensor.to

        def to(tensor, *args, **options):
            moved = move(tensor, *args, **options)
            if args == ("cpu",) and options.get("non_blocking"):
                moved.arrived = True
            return moved

        def forbidding(read):
            def forbidden(tensor, *args, **options):
                caller = sys._getframe(1).f_globals["__name__"]
                if not (caller.startswith("torch.") or hasattr(tensor, "arrived")):
                    raise RuntimeError(f"{caller} called a synchronizing operation")
                return read(tensor, *args, **options)

            return forbidden

        names = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__")
        with mock.patch.multiple(
            torch.Tensor, to=to, **{n: forbidding(getattr(torch.Tensor, n)) for n in names}
        ):
            yield

    @contextmanager
    def held_up(self):
        self.held, waits = True, self.waits
        try:
            yield lambda: self.waits == waits
        finally:
            self.held = False

    def capture(self, work, within):
        def replay(within=nullcontext()):  # noqa: B008
            self.capturing = True
            try:
                with within:
                    work()
            finally:
                self.capturing = False

        for _ in range(WARM_UP):
            work()
        replay(within)
        return replay


class _Event:
    def __init__(self, simulation, enable_timing=False):
        self._simulation, self._timed = simulation, enable_timing

    def record(self, stream):
        self._allowed()
        self._held = self._simulation.held
        self.at = max(self._simulation.free_at, time.perf_counter())

    def query(self):
        self._allowed()
        return time.perf_counter() >= self.at and not (self._held and self._simulation.held)

    def synchronize(self):
        self._simulation.waits += not self.query()
        time.sleep(max(self.at - time.perf_counter(), 0))

    def elapsed_time(self, later):
        assert self._timed and later._timed and self.query() and later.query()
        return (later.at - self.at) * 1000

    def _allowed(self):
        if self._simulation.capturing:
            raise RuntimeError("an event was used while a graph was being captured")
