"""Take any kind of torch tensor apart into plain strided ones, on its own device and without waiting."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from otel_ml.tensors import _torch_private as private
from otel_ml.tensors._torch_spans import PLAIN_TYPES, span_of
from otel_ml.tensors._torch_streams import capturing
from otel_ml.tensors._values import memory_order, pieces, unbroadcast

_DEVICES_WITH_MEMORY = ("cpu", "cuda", "mps", "xpu")  # A lazy device, such as XLA, shows no storage.
_WITHOUT_ADDITION = ("torch.float8", "torch.uint16", "torch.uint32", "torch.uint64")


class Stored(NamedTuple):
    """What a tensor holds. `zeros` and `repeats` are as in `Values`."""

    blocks: list[torch.Tensor]
    zeros: int = 0
    repeats: int = 1

    def pieces(self, limit: int) -> Iterator[torch.Tensor]:
        """Its values as flat tensors of 1 to `limit` numbers."""
        for block in self.blocks:
            for piece in pieces(block, limit):
                piece = piece.dequantize() if piece.is_quantized else piece.resolve_conj().resolve_neg()
                # `view` would leave a single value its old stride, and then refuse to change its type.
                yield piece.contiguous().as_strided((piece.numel(),), (1,))


def unwrap(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that holds this process's values, or None if there are none."""
    if _is_ordinary(tensor):
        return None if capturing(tensor.device) else tensor
    with private.untraced():
        local = _local(tensor)
        if not has_data(local):
            return None
        return _from_wrapper(local) if _is_wrapper(local) else local


def has_data(tensor: torch.Tensor) -> bool:
    if _is_ordinary(tensor):
        return not capturing(tensor.device)
    with private.untraced():
        tensor = _local(tensor)
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or private.is_fake(tensor):
            return False
        return not (_is_freed(tensor) or capturing(tensor.device))


def needs_copy(tensor: torch.Tensor) -> bool:
    """Whether its values may have to be worked out in full, to be taken apart."""
    tensor = _local(tensor)
    return _is_wrapper(tensor) or tensor.layout != torch.strided or _is_sub_byte(tensor)


def is_shard(tensor: Any) -> bool:
    if type(tensor) in PLAIN_TYPES or not private.is_dtensor(tensor):
        return False
    return not all(placement.is_replicate() for placement in tensor.placements)


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    if _is_ordinary(tensor) and not private.is_tracing():
        return tuple(tensor.shape)
    if torch.nn.parameter.is_lazy(tensor):
        return (0,)
    with private.untraced():
        tensor = _local(tensor)
        if _is_packed_jagged(tensor):
            tensor = tensor.values()
        if tensor.is_nested:
            shapes = [row.shape for row in tensor.unbind()]
            return (len(shapes), *map(max, zip(*shapes, strict=True)))
        return tuple(map(int, tensor.shape))


def take_apart(tensor: torch.Tensor) -> Stored:
    """Split up an unwrapped tensor."""
    check_dtype(tensor)
    if tensor.is_nested:
        with private.untraced():  # The jagged layout is a subclass, which needs its own dispatch.
            rows = [tensor.values()] if _is_packed_jagged(tensor) else tensor.unbind()
            return Stored([row.detach() for row in rows])
    with private.unobserved():
        tensor = tensor.detach()
        if private.is_symbolic_zero(tensor):
            return Stored([], zeros=tensor.numel())
        if tensor.is_mkldnn:
            return Stored([tensor.to_dense()])
        if tensor.is_quantized:
            return Stored([tensor.dequantize() if _is_sub_byte(tensor) else tensor])
        if tensor.layout != torch.strided:
            values = _coo_values(tensor) if tensor.is_sparse else tensor.values()
            return Stored([values], zeros=tensor.numel() - values.numel())
        shape, repeats = unbroadcast(tensor.shape, tensor.stride())
        distinct = tensor.as_strided(shape, tensor.stride())
        return Stored([distinct.permute(memory_order(tensor.stride()))], repeats=repeats)


def check_dtype(tensor: torch.Tensor) -> None:
    """Refuse the types that torch stores but cannot compute with: raw bits, and packed pairs of floats."""
    name = str(tensor.dtype).removeprefix("torch.")
    is_narrow = name.removeprefix("u") in {f"int{bits}" for bits in range(1, 8)}
    if is_narrow or name.startswith(("bits", "float4")):
        raise TypeError(f"expected an array of numbers, not {type(tensor).__name__} of {tensor.dtype}")


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """A quick test that nearly all of a model's tensors pass: it is plain, and lies in its own memory."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_cpu:
        return span_of(tensor) is not None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    try:
        storage = tensor.untyped_storage()
        start, end = storage.data_ptr(), tensor.data_ptr() + tensor.nbytes
    except RuntimeError:  # The wrappers of `vmap` and `grad` have no storage.
        return False
    return bool(start) and end <= start + storage.nbytes() and tensor.is_contiguous()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    tensor = private.without_transforms(tensor)
    return _local(private.local_shard(tensor)) if private.is_dtensor(tensor) else tensor


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that computes its values, so that its own memory means nothing."""
    dispatch = type(tensor).__torch_dispatch__
    return dispatch is not torch.Tensor.__torch_dispatch__ and not tensor.is_nested


def _from_wrapper(tensor: Any) -> torch.Tensor | None:
    if isinstance(tensor, torch.masked.MaskedTensor):
        return unwrap(tensor.get_data().to_dense()[tensor.get_mask().to_dense()])
    for method in ("dequantize", "clone"):  # Quantised weights answer the first, thin wrappers the second.
        try:
            result = getattr(tensor, method)()
        except Exception:  # A subclass refuses an operation with any error it likes.
            continue
        if isinstance(result, torch.Tensor) and not _is_wrapper(result):
            return unwrap(result)
    inner = [value for value in vars(tensor).values() if isinstance(value, torch.Tensor)]
    if len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype):
        return unwrap(inner[0])
    raise TypeError(f"cannot read the values of {type(tensor).__name__}")


def _is_freed(tensor: torch.Tensor) -> bool:
    """Whether its shape reaches past its memory, as when FSDP has released a parameter between uses."""
    if tensor.layout != torch.strided or tensor.device.type not in _DEVICES_WITH_MEMORY:
        return False
    if tensor.is_nested or _is_wrapper(tensor) or _is_sub_byte(tensor) or private.is_symbolic_zero(tensor):
        return False
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    return tensor.numel() > 0 and bool(needed > tensor.untyped_storage().nbytes())


def _is_sub_byte(tensor: torch.Tensor) -> bool:
    """Whether several quantised values share a byte, so that it cannot be sliced."""
    return tensor.is_quantized and "x" in str(tensor.dtype)


def _is_packed_jagged(tensor: Any) -> bool:
    """Whether its rows fill its values. Cutting them apart would read their offsets from the device."""
    return bool(tensor.layout == torch.jagged and tensor.lengths() is None)


def _coo_values(tensor: torch.Tensor) -> torch.Tensor:
    """Its values with duplicates added up. Finding how many are left would wait, so zeros fill the rest."""
    indices, values = private.coo_parts(tensor)
    if tensor.is_coalesced() or len(values) < 2:
        return values
    if str(values.dtype).startswith(_WITHOUT_ADDITION):
        values = values.to(torch.float32 if values.is_floating_point() else torch.float64)
    sparse_shape = tensor.shape[: len(indices)]
    keys = indices.new_zeros(len(values))
    for size, index in zip(sparse_shape, indices, strict=True):
        keys = keys * size + index
    keys, order = keys.sort()
    ranks = (keys != keys.roll(1)).cumsum(0)
    rows = torch.empty_like(order).scatter_(0, order, ranks - ranks[:1])
    merged = values.new_zeros((min(len(values), math.prod(sparse_shape)), *values.shape[1:]))
    return merged.index_add_(0, rows, values)
