"""A hash of each parameter's bits, by which a reader tells whether the ranks' replicas are still equal."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from otel_ml import tensors
from otel_ml.adapters.pytorch import devices, private
from otel_ml.recording.lane import FINGERPRINT
from otel_ml.store import notes
from otel_ml.store.checksum import crc32c
from otel_ml.store.fingerprints import Roster, spell
from otel_ml.telemetry.step import TRAIN, Step
from otel_ml.tensors._torch_private import unobserved
from otel_ml.tensors._torch_values import host_view

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.models import Named
    from otel_ml.adapters.pytorch.replicas import Replicas

_WORDS = {1: torch.uint8, 2: torch.int16}
_AT_ONCE = 2**20  # Words. It bounds the memory that hashing takes on a device.
_PRIME = 2**31 - 1


@dataclass
class _Taken:
    """It waits for its step's number, and on an accelerator for its hashes."""

    is_scalar: ClassVar[bool] = False
    roster: Roster
    hashes: list[int] | torch.Tensor
    event: Any
    named: set[str]  # The rosters that the run has.

    def ready(self) -> bool:
        return isinstance(self.hashes, list) or (self.event is not None and bool(self.event.query()))

    def finish(self, step: Step) -> None:
        key = self.roster.key
        repeated = any(kind == notes.FINGERPRINT and data["roster"] == key for kind, data in step.notes)
        if repeated or not (step.counts and step.mode == TRAIN and FINGERPRINT in step.due):
            return
        if self.event is not None and not self.event.query():
            self.event.synchronize()
        if key not in self.named:
            self.named.add(key)
            step.note(notes.ROSTER, **self.roster.note())
        hashes = self.hashes if isinstance(self.hashes, list) else self.hashes.tolist()
        step.note(notes.FINGERPRINT, roster=key, hashes=spell(hashes))


def take(step: Step, parameters: Named, replicas: Replicas, named: set[str]) -> None:
    taken = {name for late in step.late if isinstance(late, _Taken) for name in late.roster.names}
    groups: dict[tuple[int | None, torch.device], dict[str, torch.Tensor]] = {}
    for name, parameter in parameters:
        if name not in taken and (own := _whole(parameter)) is not None:
            groups.setdefault((replicas.group_of(parameter), own.device), {})[name] = own
    with unobserved():
        for (group, device), members in groups.items():
            names, values = tuple(members), list(members.values())
            if devices.on_host(values[0]):
                late = _Taken(Roster(names, group, "crc32c"), list(map(hash_on_host, values)), None, named)
            else:
                hashes, event = _fetch_later(torch.stack(list(map(hash_on_device, values))), device)
                late = _Taken(Roster(names, group, "sums"), hashes, event, named)
            step.wait_for(late)


def hash_on_device(tensor: torch.Tensor) -> torch.Tensor:
    """Its words, each times a factor for its place. Integers wrap alike in any order of adding."""
    flat = _flat(tensor)
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    total = torch.zeros((), dtype=torch.int64, device=words.device)
    for piece in words.split(_AT_ONCE):
        total = (total * 48271 + (piece * _factors(words.device)[: len(piece)]).sum() % _PRIME) % _PRIME
    return total


@functools.lru_cache(maxsize=1)
def _factors(device: torch.device) -> torch.Tensor:
    places = torch.arange(1, _AT_ONCE + 1, device=device)
    return places * places % _PRIME * places % (_PRIME - 1) + 1


def hash_on_host(tensor: torch.Tensor) -> int:
    return (
        crc32c(host_view(tensor if tensor.is_contiguous() else _flat(tensor), "B")) if tensor.numel() else 0
    )


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))


def _fetch_later(hashes: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, Any]:
    clock = devices.make_clock(device)
    return (hashes, None) if clock is None else (hashes.to("cpu", non_blocking=True), clock.record())


def _whole(parameter: torch.Tensor) -> torch.Tensor | None:
    """Its values as a plain tensor, if they are all here."""
    if tensors.is_shard(parameter) or not tensors.has_data(parameter):
        return None
    own = private.local(parameter)
    plain = type(own) in (torch.Tensor, torch.nn.Parameter) and own.layout is torch.strided
    return own if plain and not (own.is_quantized or own.is_nested) else None
