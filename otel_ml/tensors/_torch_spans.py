"""The short way from an ordinary CPU tensor to its memory. It is taken for every tensor of a model."""

from __future__ import annotations

import torch

from otel_ml.tensors import _torch_private as private
from otel_ml.tensors._host import Span

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# The types that the kernels read in place, with the NumPy character of their `Chunk`.
KINDS = {torch.float32: "f", torch.bfloat16: "H", torch.float16: "e", torch.float64: "d"}


def span_of(tensor: torch.Tensor) -> Span | None:
    """Where its values lie, in any order, or None if a kernel cannot simply read them there."""
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.is_nested:
        return None
    dtype = tensor.dtype
    if dtype not in KINDS or tensor.layout is not torch.strided or tensor.is_neg():
        return None
    try:
        storage = tensor.untyped_storage()
        start, address, size = storage.data_ptr(), tensor.data_ptr(), tensor.nbytes
    except RuntimeError:  # The wrappers of `vmap` and `grad` have no storage.
        return None
    if start and address + size <= start + storage.nbytes() and (tensor.is_contiguous() or _is_dense(tensor)):
        return address, size // dtype.itemsize, KINDS[dtype]
    return None


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether some order of its axes is contiguous, as for a transposed or a channels-last tensor."""
    if private.is_tracing():  # Reading the shape would be recorded.
        return False
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
