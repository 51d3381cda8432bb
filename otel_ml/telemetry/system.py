"""The process and its GPUs, under the names of the semantic conventions."""

from __future__ import annotations

import gc
import itertools
import operator
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import psutil

from otel_ml.telemetry import names
from otel_ml.telemetry.instruments import Instrument
from otel_ml.telemetry.meters import Labels

_GPU = ("hw.id", "hw.name", "hw.vendor", "hw.type")

CPU_TIME = Instrument("counter", "process.cpu.time", "s", "CPU time used.", ("cpu.mode",))
CPU_SHARE = Instrument(
    "gauge", "process.cpu.utilization", "1", "Share of the available cores.", ("cpu.mode",)
)
MEMORY = Instrument("level", "process.memory.usage", "By", "Resident memory.", ())
VIRTUAL_MEMORY = Instrument("level", "process.memory.virtual", "By", "Virtual memory.", ())
THREADS = Instrument("level", "process.thread.count", "{thread}", "Threads.", ())
COLLECTIONS = Instrument(
    "counter", "cpython.gc.collections", "{collection}", "Garbage collections.", ("cpython.gc.generation",)
)
GC_DURATION = Instrument("duration", names.GC_DURATION, "s", "Pause for one garbage collection.", ())
ALLOCATOR = Instrument(
    "gauge",
    names.ACCELERATOR_MEMORY,
    "By",
    "Memory of the framework's allocator.",
    (names.DEVICE, names.MEMORY_STATE),
)
GPU_SHARE = Instrument("gauge", "hw.gpu.utilization", "1", "Share of time that a kernel ran.", _GPU)
GPU_MEMORY = Instrument("level", "hw.gpu.memory.usage", "By", "GPU memory used by all processes.", _GPU)
GPU_MEMORY_LIMIT = Instrument("level", "hw.gpu.memory.limit", "By", "Size of the GPU's memory.", _GPU)
GPU_MEMORY_SHARE = Instrument("gauge", "hw.gpu.memory.utilization", "1", "Share of GPU memory used.", _GPU)
POWER = Instrument("gauge", "hw.power", "W", "Power drawn.", _GPU)

Observation = tuple[Instrument, Labels, float]


class Accelerator(NamedTuple):
    """One that the framework has used."""

    name: str
    uuid: str | None
    memory: dict[str, int]  # Its allocator's bytes: `allocated`, `reserved` and `peak`.


class System:
    def __init__(self) -> None:
        self._process: psutil.Process | None = None
        with suppress(psutil.Error, OSError):  # A sandbox may hide /proc.
            process = psutil.Process()
            self._process, self._last_cpu = process, (time.monotonic(), process.cpu_times())
        self._gpus = _Gpus()

    def observe(self, accelerators: Sequence[Accelerator]) -> Iterator[Observation]:
        if self._process is not None:
            with suppress(psutil.Error, OSError):
                yield from self._of_process(self._process)
        for generation, counts in enumerate(gc.get_stats()):
            yield COLLECTIONS, (str(generation),), counts["collections"]
        for each in accelerators:
            yield from ((ALLOCATOR, (each.name, state), size) for state, size in each.memory.items())
        yield from self._gpus.observe([each.uuid for each in accelerators if each.uuid])

    def close(self) -> None:
        self._gpus.close()

    def _of_process(self, process: psutil.Process) -> Iterator[Observation]:
        at = time.monotonic()
        with process.oneshot():
            times, memory, threads = process.cpu_times(), process.memory_info(), process.num_threads()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        (since, before), self._last_cpu = self._last_cpu, (at, times)
        for mode in ("user", "system"):
            used = getattr(times, mode)
            yield CPU_TIME, (mode,), used
            yield CPU_SHARE, (mode,), min((used - getattr(before, mode)) / max(at - since, 0.01) / cores, 1.0)
        yield MEMORY, (), memory.rss
        yield VIRTUAL_MEMORY, (), memory.vms
        yield THREADS, (), threads


def describe_gpus() -> str:
    gpus = _Gpus()
    gpus.close()
    return ", ".join(str(labels[1]) for _, labels in gpus.devices) or gpus.why_none


class _Gpus:
    """Silent without `nvidia-ml-py` or a driver. NVML makes no CUDA context, and waits for no kernel."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self.devices: list[tuple[Any, Labels]] = []
        self.why_none = "none is visible"
        try:
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(Exception):  # One that has fallen off the bus, or that is not ours to see.
                    self._add(index)
        except ImportError:
            self.why_none = "not measured: pip install 'otel-ml[gpu]'"
        except Exception as error:
            self.why_none = f"not measured: {error}"

    def observe(self, in_use: Sequence[str]) -> Iterator[Observation]:
        """Of the GPUs that the framework is known to use, or else of all that the process may."""
        nvml = self._nvml
        used = [each for each in self.devices if any(uuid in str(each[1][0]) for uuid in in_use)]
        for handle, labels in used or self.devices:
            # Each by itself: a MIG slice has no utilisation, and some boards tell no power.
            with suppress(Exception):
                yield GPU_SHARE, labels, nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
            with suppress(Exception):
                memory = nvml.nvmlDeviceGetMemoryInfo(handle)
                yield GPU_MEMORY, labels, memory.used
                yield GPU_MEMORY_LIMIT, labels, memory.total
                yield GPU_MEMORY_SHARE, labels, memory.used / memory.total
            with suppress(Exception):
                yield POWER, labels, nvml.nvmlDeviceGetPowerUsage(handle) / 1000

    def close(self) -> None:
        with suppress(Exception):
            self._nvml.nvmlShutdown()

    def _add(self, index: int) -> None:
        handle = self._nvml.nvmlDeviceGetHandleByIndex(index)
        uuid, name = map(_text, (self._nvml.nvmlDeviceGetUUID(handle), self._nvml.nvmlDeviceGetName(handle)))
        visible = [each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", str(index)).split(",")]
        if any(
            each == str(index) or each.startswith("MIG-") or uuid.startswith(each) for each in visible if each
        ):
            self.devices.append((handle, (uuid, name, "NVIDIA", "gpu")))


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Pauses:
    """Times garbage collections without running any Python code.

    Python code in a collector's callback is where a pending Ctrl-C would be raised, and it would be lost
    there. So the callback is `getattr(timer, phase, info)`, and each phase is a property that advances an
    iterator.
    """

    def __init__(self) -> None:
        self._pauses: deque[int] = deque(maxlen=100_000)
        started, clock = [time.perf_counter_ns()], iter(time.perf_counter_ns, None)
        start = map(operator.setitem, itertools.repeat(started), itertools.repeat(0), clock)
        lasted = map(operator.sub, clock, map(operator.itemgetter(0), itertools.repeat(started)))
        phases = {"start": start, "stop": map(self._pauses.append, lasted)}
        timer = type("Timer", (), {phase: property(partial(next, each)) for phase, each in phases.items()})
        self._callback: Any = partial(getattr, timer())
        gc.callbacks.append(self._callback)

    def take(self) -> npt.NDArray[np.float64]:
        """The seconds of each since the last call."""
        return np.array([self._pauses.popleft() for _ in range(len(self._pauses))], np.float64) / 1e9

    def close(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._callback)
