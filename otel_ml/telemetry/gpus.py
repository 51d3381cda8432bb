"""The GPUs, as NVML tells of them, under the names of the semantic conventions."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from otel_ml.telemetry.instruments import Instrument
from otel_ml.telemetry.meters import Labels

_GPU = ("hw.id", "hw.name", "hw.vendor", "hw.type")

GPU_SHARE = Instrument("gauge", "hw.gpu.utilization", "1", "Share of time that a kernel ran.", _GPU)
GPU_MEMORY = Instrument("level", "hw.gpu.memory.usage", "By", "GPU memory used by all processes.", _GPU)
GPU_MEMORY_LIMIT = Instrument("level", "hw.gpu.memory.limit", "By", "Size of the GPU's memory.", _GPU)
GPU_MEMORY_SHARE = Instrument("gauge", "hw.gpu.memory.utilization", "1", "Share of GPU memory used.", _GPU)
POWER = Instrument("gauge", "hw.power", "W", "Power drawn.", _GPU)


def describe() -> str:
    gpus = Gpus()
    gpus.close()
    return ", ".join(str(labels[1]) for _, labels in gpus.devices) or gpus.why_none


class Gpus:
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

    def observe(self, in_use: Sequence[str]) -> Iterator[tuple[Instrument, Labels, float]]:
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
