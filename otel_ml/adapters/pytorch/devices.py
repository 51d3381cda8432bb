"""Times and scalars from an accelerator, without ever waiting for it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from otel_ml.adapters.pytorch import private
from otel_ml.recording.run import Store
from otel_ml.telemetry.stamps import MAX_STAMPS, now
from otel_ml.telemetry.step import Step
from otel_ml.tensors import _torch_streams as streams
from otel_ml.tensors._torch_streams import Moment

if TYPE_CHECKING:
    from otel_ml.telemetry.system import Accelerator

PATIENCE = 30.0  # Seconds that a flush or the exit waits for a device to get any further.
MOST_UNSTORED = 4096  # Scalars in one step.

# A device's clock is read a little slow, for only a moment that is placed too early is ever put right. One
# that ran fast would take its moments further ahead with each hour, until they hid the waits for data.
_RATE = 0.9998
_WITH_EVENTS = ("cuda", "xpu")
_MEMORY = {"allocated": "memory_allocated", "reserved": "memory_reserved", "peak": "max_memory_allocated"}
_MPS_MEMORY = {"allocated": "current_allocated_memory", "reserved": "driver_allocated_memory"}


class Clock:
    """Tells when one device reached each moment that the host stamped."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.capturing = partial(streams.capturing, device)
        self.marked: Step | None = None  # The latest, for marks from places that cannot tell the step.
        self._last: tuple[Moment, int, int] | None = None  # With when it was queued, and when reached.
        self._stuck = False

    def mark(self, step: Step, at: int) -> None:
        self.marked = step
        if len(step.late) < MAX_STAMPS and not self.capturing():
            step.wait_for(_Mark(self, Moment(self.device, timed=True), at))

    def wait(self, moment: Moment) -> None:
        """The driver's own wait could not be interrupted, and would never end on a device that hangs."""
        if moment.passed():
            return
        deadline = time.monotonic() + (0 if self._stuck else PATIENCE)
        while not moment.passed():
            self._stuck = time.monotonic() >= deadline
            if self._stuck:
                raise TimeoutError(f"{self.device} has not finished its work in {PATIENCE:g} s")
            time.sleep(0.0005)

    def place(self, step: Step, moment: Moment, queued: int) -> None:
        """Events only tell the time between them. None is reached before it is queued, which anchors them."""
        times = step.device_times = step.device_times or {}
        reached = queued
        if self._last is not None:
            last, last_queued, last_reached = self._last
            reached = max(queued, min(last_reached + int(moment.since(last) * _RATE), now()))
            if last_queued <= step.start:
                times.setdefault(step.start, max(step.start, last_reached))
        times[queued] = reached
        self._last = moment, queued, reached


@dataclass(slots=True)
class _Awaited:
    is_scalar: ClassVar[bool] = False
    clock: Clock
    moment: Moment

    def ready(self) -> bool:
        return self.moment.passed()


@dataclass(slots=True)
class _Mark(_Awaited):
    at: int

    def finish(self, step: Step) -> None:
        self.clock.wait(self.moment)
        self.clock.place(step, self.moment, self.at)


@dataclass(slots=True)
class _Cost(_Awaited):
    """Of work of ours, which ends at `moment`."""

    begun: Moment
    on_host: int
    charge: Callable[[int], None]

    def finish(self, step: Step) -> None:
        self.clock.wait(self.moment)
        self.charge(max(int(self.moment.since(self.begun)) - self.on_host, 0))


class Arrival:
    """A small tensor's values as they are now, on their way to the host.

    From a device with no events they are never ready, and are fetched with others when too many steps wait.
    """

    __slots__ = ("_clock", "_moment", "_tensor")

    def __init__(self, tensor: torch.Tensor, clock: Clock | None) -> None:
        self._clock, self._moment = clock, None if clock is None else streams.fetch(tensor)
        self._tensor = tensor.clone() if self._moment is None else self._moment.brings

    def ready(self) -> bool:
        return self._moment is not None and self._moment.passed()

    def result(self) -> torch.Tensor:
        if self._clock is not None and self._moment is not None:
            self._clock.wait(self._moment)
        return self._tensor


@dataclass(slots=True)
class _Scalar:
    is_scalar: ClassVar[bool] = True
    arrival: Arrival
    store: Callable[[Step, Any], None]
    many: bool

    def ready(self) -> bool:
        return self.arrival.ready()

    def finish(self, step: Step) -> None:
        tensor = self.arrival.result()
        self.store(step, tensor.tolist() if self.many else float(tensor.item()))


class Devices:
    def __init__(self) -> None:
        self._clocks: dict[torch.device, Clock | None] = {}
        self._kinds: tuple[Clock, ...] = ()  # One for each type of device.
        self.any = False  # An accelerator has been seen.
        self.clock: Clock | None = None  # That of the device last worked on.

    def use(self, tensor: torch.Tensor) -> bool:
        """Note where work is about to be done. False if none really is: it is only shapes, or a capture."""
        if on_host(tensor) or tensor.is_meta:
            self.clock = None
            return not tensor.is_meta
        self.clock = self._clock_of(tensor.device)
        return not self.capturing()

    def capturing(self) -> bool:
        return any(clock.capturing() for clock in self._kinds)

    @contextmanager
    def charged(self, step: Step, charge: Callable[[int], None]) -> Iterator[None]:
        """Later, `charge` is told how many nanoseconds longer the device took for this than the host."""
        if (clock := self.clock) is None or clock.capturing():
            yield
            return
        begun, started = Moment(clock.device, timed=True), now()
        cost = _Cost(clock, begun, begun, 0, charge)
        step.wait_for(cost)  # Ahead of its results, whose own wait has no end.
        yield
        cost.moment, cost.on_host = Moment(clock.device, timed=True), now() - started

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
        if (clock := self._clock_of(tensor.device)) is None or not clock.capturing():
            step.wait_for(_Scalar(Arrival(tensor.detach(), clock), store, many))
            if len(step.late) % MOST_UNSTORED == 0:
                _store_oldest(step)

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
            self._kinds = tuple(
                {each.device.type: each for each in [*self._clocks.values()] if each}.values()
            )
        return self._clocks[device]


def on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def make_clock(device: torch.device) -> Clock | None:
    return Clock(device) if device.type in _WITH_EVENTS else None


def _store_oldest(step: Step) -> None:
    """A step that never ends, as while a graph is replayed, must not pile up events and pinned memory."""
    older, newer = step.late[: -MOST_UNSTORED // 2], step.late[-MOST_UNSTORED // 2 :]
    step.late = [*(each for each in older if not isinstance(each, _Scalar)), *newer]
    for each in older:
        if isinstance(each, _Scalar):
            each.finish(step)
