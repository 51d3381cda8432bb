"""Which part of a tensor this process holds. Only its description is read: no other process is asked."""

from __future__ import annotations

from typing import Any, NamedTuple

from otel_ml.tensors._inspect import is_shard
from otel_ml.tensors._sources import is_tensor


class Shard(NamedTuple):
    whole: tuple[int, ...]  # The tensor's shape.
    piece: str | None  # Equal where processes hold the same part. None for a term of a sum, which is no part.
    start: tuple[int, ...] | None = None  # Its first element's place in the whole, if it is one block of it.


def shard_of(array: Any) -> Shard | None:
    """None if the whole is here."""
    if not is_shard(array):
        return None
    whole = tuple(map(int, array.shape))
    if not is_tensor(array):
        return Shard(whole, " ".join(sorted({str(each.index) for each in array.addressable_shards})))
    return _of_dtensor(array, whole)


def _of_dtensor(array: Any, whole: tuple[int, ...]) -> Shard:
    mesh, cuts = array.device_mesh, []
    for axis, (placement, at) in enumerate(zip(array.placements, mesh.get_coordinate() or (), strict=False)):
        if placement.is_partial() and mesh.size(axis) > 1:
            return Shard(whole, None)
        if not (placement.is_replicate() or placement.is_partial()):
            cuts.append((placement, at, mesh.size(axis)))
    return Shard(whole, ".".join(str(at) for _, at, _ in cuts), _start(whole, cuts))


def _start(whole: tuple[int, ...], cuts: list[tuple[Any, int, int]]) -> tuple[int, ...] | None:
    """Each axis of the mesh cuts what the ones before it left, as `torch.chunk` does."""
    start, sizes = [0] * len(whole), list(whole)
    for placement, at, ways in cuts:
        if type(placement).__name__ != "Shard":  # A strided one takes rows from all over.
            return None
        size = sizes[placement.dim]
        chunk = -(-size // ways)
        before = min(at * chunk, size)
        start[placement.dim] += before
        sizes[placement.dim] = min(chunk, size - before)
    return tuple(start)
