"""Look into what loaders and modules pass around, without running any of the user's code.

A lazy mapping may load, or draw random numbers, each time that it is indexed. Only real storage is read.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections import UserDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

MAX_DEPTH, MAX_CHILDREN = 4, 256
_LABEL_KEYS = {"label", "labels", "target", "targets", "y"}
_MORE_THAN_ANY = 1000


def children(value: object) -> list[tuple[Any, Any]]:
    """By position or key."""
    if isinstance(value, UserDict):
        value = value.data
    if isinstance(value, dict):
        return list(itertools.islice(dict.items(value), MAX_CHILDREN))
    if isinstance(value, (list, tuple)):
        items = list.__iter__(value) if isinstance(value, list) else tuple.__iter__(value)
        return list(enumerate(itertools.islice(items, MAX_CHILDREN)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def leaves(name: str, value: object, depth: int = MAX_DEPTH) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth:
        for key, child in children(value):
            yield from leaves(f"{name}_{key}", child, depth - 1)


def first_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    if type(value) in (list, tuple) and value and isinstance(value[0], torch.Tensor):
        return value[0]
    return next((tensor for _, tensor in leaves("", value)), None)


def count_parts(batch: Any) -> int:
    """A batch with more parts than its model takes has labels. So has one that names them."""
    if type(batch) in (list, tuple):
        return len(batch)
    keys = [key for key, _ in children(batch)]
    return (
        len(keys) if isinstance(batch, (list, tuple)) else _MORE_THAN_ANY * (not _LABEL_KEYS.isdisjoint(keys))
    )


def size_of_batch(batch: Any, at_most: int | None) -> int | None:
    """`at_most` is the loader's batch size. The samples need not lie along the first tensor's first axis."""
    first = first_tensor(batch)
    leading = first.shape[0] if first is not None and not first.is_nested and first.ndim else None
    if at_most is None or leading == at_most:
        return leading
    parts = [part for _, part in children(batch)] or [batch]
    shapes = [part.shape for part in parts if isinstance(part, torch.Tensor) and not part.is_nested]
    candidates = [
        *(shape[0] for shape in shapes if len(shape) == 1),  # Labels or lengths.
        *(size_of_packed(part) for part in parts if isinstance(part, PackedSequence)),
        *(len(part) for part in parts if type(part) in (list, tuple)),  # Samples that cannot be stacked.
        *(shape[axis] for axis in (0, 1) for shape in shapes if len(shape) > axis),
    ]
    return next((size for size in candidates if size <= at_most), leading)


def size_of_packed(packed: PackedSequence) -> int:
    return int(packed.batch_sizes[0])  # These are always on the host.


def size_of_input(batch_axis: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    if args and type(args[0]) is PackedSequence:
        return size_of_packed(args[0])
    tensor = _first_input(args, kwargs)
    if tensor is not None and args and type(args[0]) is list and _is_one_image(tensor):
        return len(args[0])  # Of many sizes, as a detector takes them.
    # A vector of floats is one sample's features; one of integers is a batch of ids.
    if tensor is None or tensor.ndim <= tensor.dtype.is_floating_point:
        return None
    return tensor.size(batch_axis if tensor.ndim > 1 + tensor.dtype.is_floating_point else 0)


def _is_one_image(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 3 and tensor.size(0) == 3


def shape_of_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
    tensor = _first_input(args, kwargs)
    return () if tensor is None or tensor.is_nested else tuple(tensor.shape)


def _first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    tensor = first_tensor(args)
    return first_tensor(kwargs) if tensor is None else tensor


def count_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Of a model with an embedding, whose input is a matrix of ids. Padding counts."""
    ids = kwargs.get("input_ids")
    ids = first_tensor(args or kwargs) if ids is None else ids
    is_ids = type(ids) is torch.Tensor and ids.dtype in (torch.int64, torch.int32) and ids.ndim == 2
    return ids.numel() if is_ids else 0  # type: ignore[union-attr]


def glimpse(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[weakref.ref[torch.Tensor]]:
    """A model's inputs, to be looked at if its loss is not finite. They are freed as early as ever."""
    if len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor:
        return [weakref.ref(args[0])]
    return [weakref.ref(each) for each in _tensors((*args, *kwargs.values()), MAX_DEPTH)]


def _tensors(values: Iterable[Any], depth: int) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif depth and value is not None:
            yield from _tensors((child for _, child in children(value)), depth - 1)
