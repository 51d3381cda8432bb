"""Follow a device's queue of work without holding it up, and without disturbing the capture of a graph."""

from __future__ import annotations

import os
import weakref
from typing import Any

import torch
from numpy.typing import NDArray

_PINNING = ("cuda", "xpu")


def has_events(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "Event")


def capturing(device: torch.device) -> bool:
    """While a graph is captured nothing runs, whatever is queued becomes part of it, and a query ruins it."""
    asks = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return asks is not None and bool(asks())


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy from memory that is not pinned may wait for all that the device has queued."""
    on_host = torch.from_numpy(values)
    if device.type in _PINNING:
        return on_host.pin_memory().to(device, non_blocking=True)
    return on_host.to(device)


class Moment:
    """The place that a device's current stream has been filled to. `brings` has arrived once it is passed."""

    __slots__ = ("__weakref__", "_device", "_event", "_passed", "brings")

    def __init__(self, device: torch.device, *, timed: bool = False, brings: Any = None) -> None:
        backend: Any = getattr(torch, device.type)
        self._device, self._passed, self.brings = device, False, brings
        self._event = backend.Event(enable_timing=True) if timed else backend.Event()
        if hasattr(backend, "current_stream"):
            self._event.record(backend.current_stream(device))
        else:
            self._event.record()
        _alive.add(weakref.ref(self, _alive.discard))

    def passed(self) -> bool:
        if not self._passed and not capturing(self._device):
            self._passed = bool(self._event.query())
        return self._passed

    def wait(self) -> None:
        if not self._passed:
            self._event.synchronize()
            self._passed = True

    def since(self, earlier: Moment) -> float:
        """Nanoseconds. Both are timed, and have been passed."""
        return float(earlier._event.elapsed_time(self._event)) * 1e6


def fetch(tensor: torch.Tensor) -> Moment:
    """It brings the tensor's values as they are now, into pinned memory."""
    return Moment(tensor.device, brings=tensor.to("cpu", non_blocking=True, copy=True))


# Freeing an event or pinned memory calls the driver, which aborts a forked child, such as a loader's worker.
# So a child never lets go of those that it has inherited.
_alive: set[weakref.ref[Moment]] = set()
_inherited: list[Moment | None] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _inherited.extend(each() for each in _alive.copy()), after_in_parent=_inherited.clear
    )
