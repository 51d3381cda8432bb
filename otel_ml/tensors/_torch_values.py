"""The values of torch tensors, in host memory."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from otel_ml.tensors import _torch_layouts as layouts
from otel_ml.tensors import _torch_private as private
from otel_ml.tensors._torch_spans import KINDS, span_of
from otel_ml.tensors._values import CHUNK_SIZE, Chunk, Values, check_dense_size, pieces, widen

_COPY_SIZE = 1 << 17  # Values converted by torch at a time: its calls cost more than NumPy's.


@contextlib.contextmanager
def values_of(tensor: torch.Tensor) -> Iterator[Values]:
    local = layouts.unwrap(tensor)
    if local is None:
        yield Values(tuple)
        return
    stored, magnitudes = layouts.take_apart(local), local.is_complex()
    with private.unobserved():
        yield Values(lambda: _chunks(stored), stored.zeros, stored.repeats, magnitudes)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    local = layouts.unwrap(tensor)
    if local is None:
        raise ValueError(f"this {type(tensor).__name__} holds no data")
    layouts.check_dtype(local)
    if local.is_nested:
        raise TypeError(f"a nested {type(tensor).__name__} is ragged, so it makes no array")
    with private.unobserved():
        local = local.detach()
        if local.is_quantized:
            local = local.dequantize()
        elif local.layout != torch.strided:
            if not local.is_mkldnn:
                check_dense_size(local.shape)
            local = local.to_dense()
        dtype = _numpy_compatible(local.dtype)
        result = np.empty(local.shape, str(dtype).removeprefix("torch."))
        if result.size:
            torch.frombuffer(result.reshape(-1).data, dtype=dtype).view(local.shape).copy_(local)
        return result


def exact_float(dtype: torch.dtype) -> torch.dtype:
    """The narrower of float32 and float64 that holds every value of a real type, or comes closest."""
    return torch.float32 if dtype.itemsize < 4 or dtype == torch.float32 else torch.float64


def host_view(tensor: torch.Tensor, dtype: str) -> NDArray[Any]:
    """A contiguous CPU tensor's memory. `Tensor.numpy` would forbid resizing it for good, as FSDP must."""
    item = np.dtype(dtype)
    shape, data = (tensor.nbytes // item.itemsize,), (tensor.data_ptr(), True)
    interface = {"version": 3, "shape": shape, "typestr": item.str, "data": data}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


def _chunks(stored: layouts.Stored) -> Iterator[Chunk]:
    in_place = all(span_of(block) and block.is_contiguous() for block in stored.blocks)
    for piece in stored.pieces(sys.maxsize if in_place else _COPY_SIZE):
        piece = piece.cpu()
        if piece.is_complex():
            for parts in pieces(_real_chunk(torch.view_as_real(piece)), CHUNK_SIZE):
                yield np.hypot(widen(parts[0::2]), widen(parts[1::2]))
        else:
            yield _real_chunk(piece)


def _real_chunk(piece: torch.Tensor) -> Chunk:
    if piece.dtype not in KINDS:
        piece = piece.to(exact_float(piece.dtype))
    return host_view(piece, KINDS[piece.dtype])


def _numpy_compatible(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return dtype if dtype.itemsize >= 8 else torch.complex64
    return exact_float(dtype) if dtype.is_floating_point and dtype != torch.float16 else dtype
