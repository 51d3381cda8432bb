"""A hash of each parameter's bits, by which a reader tells whether the ranks' replicas are still equal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from otel_ml import tensors
from otel_ml.adapters.pytorch import devices, private
from otel_ml.adapters.pytorch.private_distributed import is_flattened
from otel_ml.recording.lane import FINGERPRINT
from otel_ml.store import notes
from otel_ml.store.checksum import crc32c
from otel_ml.store.fingerprints import Roster, spell
from otel_ml.telemetry.step import TRAIN, Step
from otel_ml.tensors import _torch_packs as packing
from otel_ml.tensors._torch_private import unobserved
from otel_ml.tensors._torch_streams import upload
from otel_ml.tensors._torch_values import host_view

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.models import Named
    from otel_ml.adapters.pytorch.replicas import Replicas

_WORDS = {1: torch.uint8, 2: torch.int16}
_ROW = 1024  # Words.
_PRIME = 2**31 - 1


@dataclass
class _Taken:
    """It waits for its step's number, and on an accelerator for its hashes."""

    is_scalar: ClassVar[bool] = False
    roster: Roster
    hashes: list[int] | devices.Arrival
    named: set[str]  # The rosters that the run has.

    def ready(self) -> bool:
        return isinstance(self.hashes, list) or self.hashes.ready()

    def finish(self, step: Step) -> None:
        key = self.roster.key
        repeated = any(kind == notes.FINGERPRINT and data["roster"] == key for kind, data in step.notes)
        if repeated or not (step.counts and step.mode == TRAIN and FINGERPRINT in step.due):
            return
        hashes = self.hashes if isinstance(self.hashes, list) else self.hashes.result().tolist()
        if key not in self.named:
            self.named.add(key)
            step.note(notes.ROSTER, **self.roster.note())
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
                late = _Taken(Roster(names, group, "crc32c"), list(map(hash_on_host, values)), named)
            else:
                hashes = devices.Arrival(hash_on_device(values), devices.make_clock(device))
                late = _Taken(Roster(names, group, "sums"), hashes, named)
            step.wait_for(late)


def hash_on_device(members: list[torch.Tensor]) -> torch.Tensor:
    """Each one's words, times a factor for their row and one for their column.

    Integers wrap alike in any order of adding.
    """
    device = members[0].device
    totals = torch.zeros(len(members), dtype=torch.int64, device=device)
    across = upload(_factors(np.arange(_ROW)), device)
    by_word: dict[torch.dtype, list[int]] = {}
    for owner, each in enumerate(members):
        by_word.setdefault(_WORDS.get(each.element_size(), torch.int32), []).append(owner)
    for word, owners in by_word.items():
        first_rows, rows = np.zeros(len(members), np.int64), 0
        for owner in owners:
            first_rows[owner], rows = rows, rows - (-members[owner].nbytes // (word.itemsize * _ROW))
        pieces = (
            (owner, piece)
            for owner in owners
            for piece in _flat(members[owner]).view(word).split(packing.PACK_SIZE)
            if piece.numel()
        )
        done = 0
        for pack in packing.packs(pieces, 0, _ROW):
            places = np.arange(done, done := done + len(pack.owners)) - first_rows[pack.owners]
            whose, down = upload(np.stack([pack.owners, _factors(places)]), device)
            totals.index_add_(0, whose, (pack.values * across).sum(1) % _PRIME * down % _PRIME)
    return totals % _PRIME


def _factors(places: NDArray[np.int64]) -> NDArray[np.int64]:
    places = places.astype(np.int64) + 1
    return places * places % _PRIME * places % (_PRIME - 1) + 1


def hash_on_host(tensor: torch.Tensor) -> int:
    return (
        crc32c(host_view(tensor if tensor.is_contiguous() else _flat(tensor), "B")) if tensor.numel() else 0
    )


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))


def _whole(parameter: torch.Tensor) -> torch.Tensor | None:
    """Its values as a plain tensor, if they are all here."""
    if tensors.is_shard(parameter) or is_flattened(parameter) or not tensors.has_data(parameter):
        return None
    own = private.local(parameter)
    plain = type(own) in (torch.Tensor, torch.nn.Parameter) and own.layout is torch.strided
    return own if plain and not (own.is_quantized or own.is_nested) else None
