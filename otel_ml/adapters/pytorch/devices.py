"""Times and scalars from an accelerator, without ever waiting for it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from otel_ml.adapters.pytorch import private
from otel_ml.recording.run import Store
from otel_ml.telemetry.stamps import MAX_STAMPS, now
from otel_ml.telemetry.step import Step

if TYPE_CHECKING:
    from otel_ml.telemetry.system import Accelerator

_WITH_EVENTS = ("cuda", "xpu")
_MEMORY = {"allocated": "memory_allocated", "reserved": "memory_reserved", "peak": "max_memory_allocated"}
_MPS_MEMORY = {"allocated": "current_allocated_memory", "reserved": "driver_allocated_memory"}


class Clock:
    """Tells when one device reached each moment that the host stamped."""

    def __init__(self, record: Callable[[], Any], capturing: Callable[[], bool]) -> None:
        self.record, self.capturing = record, capturing
        self.marked: Step | None = None  # The latest, for marks from places that cannot tell the step.
        self._last: tuple[Any, int, int] | None = None  # An event, when it was queued, and when reached.

    def mark(self, step: Step, at: int) -> None:
        self.marked = step
        if len(step.late) < MAX_STAMPS:
            step.wait_for(_Mark(self, self.record(), at))

    def place(self, step: Step, event: Any, queued: int) -> None:
        """Events only tell the time between them. None is reached before it is queued, which anchors them."""
        times = step.device_times = step.device_times or {}
        reached = queued
        if self._last is not None:
            last_event, last_queued, last_reached = self._last
            reached = max(queued, min(last_reached + int(last_event.elapsed_time(event) * 1e6), now()))
            if last_queued <= step.start:
                times.setdefault(step.start, max(step.start, last_reached))
        times[queued] = reached
        self._last = event, queued, reached


@dataclass
class _Mark:
    is_scalar: ClassVar[bool] = False
    clock: Clock
    event: Any
    at: int

    def ready(self) -> bool:
        return bool(self.event.query())

    def finish(self, step: Step) -> None:
        if not self.event.query():
            self.event.synchronize()
        self.clock.place(step, self.event, self.at)


@dataclass
class _Scalar:
    """With no event it is never ready, and is fetched with many others when too many steps wait."""

    is_scalar: ClassVar[bool] = True
    tensor: torch.Tensor
    event: Any
    store: Callable[[Step, Any], None]
    many: bool = False

    def ready(self) -> bool:
        return self.event is not None and bool(self.event.query())

    def finish(self, step: Step) -> None:
        if self.event is not None and not self.event.query():
            self.event.synchronize()
        self.store(step, self.tensor.tolist() if self.many else float(self.tensor.item()))


class Devices:
    def __init__(self) -> None:
        self._clocks: dict[torch.device, Clock | None] = {}
        self.any = False  # An accelerator has been seen.
        self.clock: Clock | None = None  # That of the device last worked on.

    def use(self, tensor: torch.Tensor) -> bool:
        """Note where work is about to be done. False if none really is: it is only shapes, or a capture."""
        if on_host(tensor):
            self.clock = None
            return True
        self.clock = self._clock_of(tensor.device)
        return not (tensor.is_meta or self.capturing())

    def capturing(self) -> bool:
        """While a graph is captured, nothing really runs, and whatever we queued would become part of it."""
        return any(clock is not None and clock.capturing() for clock in self._clocks.values())

    def read_scalar(self, step: Step, tensor: torch.Tensor, store: Store) -> None:
        """Call `store` with the value of a tensor of one element: now, or once it has arrived."""
        if type(tensor) is torch.Tensor and on_host(tensor):
            store(step, float(tensor.item()))
            return
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            from otel_ml import tensors

            if not tensors.has_data(tensor):
                return
            tensor = private.local(tensor)
        if on_host(tensor):
            store(step, float(tensor.item()))
        else:
            self._read_later(step, tensor, store, many=False)

    def read_list(self, step: Step, tensor: torch.Tensor, store: Callable[[Step, list[Any]], None]) -> None:
        """Likewise, with the values of a small plain tensor."""
        if on_host(tensor):
            store(step, tensor.tolist())
        else:
            self._read_later(step, tensor, store, many=True)

    def _read_later(
        self, step: Step, tensor: torch.Tensor, store: Callable[[Step, Any], None], *, many: bool
    ) -> None:
        if (clock := self._clock_of(tensor.device)) is None:
            step.wait_for(_Scalar(tensor.detach().clone(), None, store, many))
        elif not clock.capturing():
            arriving = tensor.detach().to("cpu", non_blocking=True, copy=True)  # Into pinned memory.
            step.wait_for(_Scalar(arriving, clock.record(), store, many))

    def accelerators(self) -> list[Accelerator]:
        """Those in use. Only the allocator's own counters are read, so any thread may ask at any time."""
        from otel_ml.telemetry.system import Accelerator

        found = []
        for device in list(self._clocks):
            backend = getattr(torch, device.type, None)
            with suppress(AttributeError, RuntimeError, AssertionError):  # Backends differ in what they tell.
                if device.type == "mps":
                    memory = {state: getattr(backend, name)() for state, name in _MPS_MEMORY.items()}
                    found.append(Accelerator(str(device), None, memory))
                else:
                    memory = {state: getattr(backend, name)(device) for state, name in _MEMORY.items()}
                    uuid = getattr(backend.get_device_properties(device), "uuid", None)  # type: ignore[union-attr]
                    found.append(Accelerator(str(device), uuid and str(uuid), memory))
        return found

    def _clock_of(self, device: torch.device) -> Clock | None:
        if device not in self._clocks:
            self._clocks[device], self.any = make_clock(device), True
        return self._clocks[device]


def on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def make_clock(device: torch.device) -> Clock | None:
    if device.type not in _WITH_EVENTS:
        return None
    backend = getattr(torch, device.type)

    def record() -> Any:
        event = backend.Event(enable_timing=True)
        event.record(backend.current_stream(device))
        return event

    return Clock(record, getattr(backend, "is_current_stream_capturing", lambda: False))
