"""Which parameters other ranks hold too, or the rest of, as far as PyTorch vouches. No rank is asked."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from otel_ml.adapters.pytorch import private_distributed as private


@dataclass
class _Group:
    """The ranks of one DistributedDataParallel."""

    parameters: frozenset[int]
    first: int
    is_first: bool
    bypassed: bool = False  # The program trains the module inside, so nothing keeps the ranks in step.


class Replicas:
    def __init__(self) -> None:
        self._wrappers: weakref.WeakKeyDictionary[Any, _Group | None] = weakref.WeakKeyDictionary()
        self._sharders: weakref.WeakSet[Any] = weakref.WeakSet()

    def note(self, module: torch.nn.Module) -> None:
        """It may be only half built."""
        if isinstance(module, DistributedDataParallel) and module not in self._wrappers:
            self._wrappers[module] = None
        elif private.is_flat_sharder(module):
            self._sharders.update(filter(private.is_flat_sharder, module.modules()))

    def flat_slices(self) -> dict[int, list[int]]:
        """Under the first FSDP: by each parameter's `id`, its whole size and its slice's start and size."""
        found = (each for sharder in list(self._sharders) for each in private.flat_slices(sharder))
        return {id(parameter): numbers for parameter, *numbers in found}

    def group_of(self, parameter: Any) -> int | None:
        """The first of the ranks that must hold the same values. None if nothing says that any must."""
        if (group := self._find(parameter)) is not None:
            return group.first
        return int(parameter.device_mesh.mesh.flatten()[0]) if is_distributed(parameter) else None

    def is_copy(self, parameter: Any) -> bool:
        """Whether an earlier rank has the same values."""
        group = self._find(parameter)
        return (group is not None and not (group.is_first or group.bypassed)) or _is_copy(parameter)

    def count_apart(self) -> bool:
        """With uneven inputs some ranks take fewer steps, so one number stands for different moments."""
        return any(map(private.joins, list(self._wrappers)))

    def note_training(self) -> None:
        for wrapper, group in list(self._wrappers.items()):
            if group is not None:
                group.bypassed = not private.has_run(wrapper)

    def _find(self, parameter: Any) -> _Group | None:
        for wrapper, group in list(self._wrappers.items()):
            if group is None and (group := _describe(wrapper)) is not None:
                self._wrappers[wrapper] = group
            if group is not None and id(parameter) in group.parameters and private.averages(wrapper):
                return group
        return None


def _describe(wrapper: Any) -> _Group | None:
    try:
        ignored, ranks = wrapper.parameters_to_ignore, wrapper.process_group
        named = wrapper.module.named_parameters()
        parameters = frozenset(id(each) for name, each in named if name not in ignored)
        return _Group(parameters, torch.distributed.get_global_rank(ranks, 0), ranks.rank() == 0)
    except (AttributeError, ValueError, RuntimeError):  # It failed to be built, or its group has been ended.
        return None


def is_distributed(tensor: Any) -> bool:
    return type(tensor) not in (torch.Tensor, torch.nn.Parameter) and hasattr(tensor, "device_mesh")


def _is_copy(tensor: Any) -> bool:
    if not is_distributed(tensor):
        return False
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return any(at and placement.is_replicate() for placement, at in places)
