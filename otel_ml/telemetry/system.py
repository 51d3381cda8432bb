"""What the process uses of its machine, under the names of the semantic conventions."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from otel_ml.telemetry import names
from otel_ml.telemetry.gpus import Gpus
from otel_ml.telemetry.instruments import Instrument
from otel_ml.telemetry.meters import Labels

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
ALLOCATOR = Instrument(
    "gauge",
    names.ACCELERATOR_MEMORY,
    "By",
    "Memory of the framework's allocator.",
    (names.DEVICE, names.MEMORY_STATE),
)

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
        self._gpus = Gpus()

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
