"""Arrays that offer nothing but DLPack."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_ml.tensors._values import from_bfloat16

_CPU = 1
_BFLOAT16 = (4, 16, 1)  # Its code, bits and lanes.


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`, with which a capsule's content begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Bits:
    """Lets NumPy see a tensor of 16-bit values."""

    def __init__(self, tensor: _Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape[: tensor.ndim]),
            "strides": tuple(2 * each for each in tensor.strides[: tensor.ndim]) if tensor.strides else None,
            "typestr": np.dtype(np.uint16).str,
            "data": (tensor.data + tensor.byte_offset, True),
        }


def from_dlpack(array: Any) -> Any:
    """A NumPy array, or else one of a framework that the program has loaded and that can take it."""
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError):
        pass  # NumPy has neither bfloat16 nor devices.
    if array.__dlpack_device__()[0] == _CPU and (widened := _from_bfloat16(array)) is not None:
        return widened
    failure = None
    for framework in filter(None, map(sys.modules.get, ("torch", "jax.dlpack"))):
        try:
            return framework.from_dlpack(array)
        except Exception as error:  # Each refuses with an error of its own.
            failure = error
    try:
        return np.from_dlpack(array, device="cpu")  # NumPy 2.1 can ask for a host copy.
    except TypeError as error:
        raise failure or error from None


def _from_bfloat16(array: Any) -> NDArray[np.float32] | None:
    """The capsule is only looked into, so it is its maker who frees it."""
    capsule = array.__dlpack__()
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = _Tensor.from_address(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))
    if (tensor.code, tensor.bits, tensor.lanes) != _BFLOAT16:
        return None
    if not tensor.data:
        return np.empty(tensor.shape[: tensor.ndim], np.float32)
    return from_bfloat16(np.asarray(_Bits(tensor)))
