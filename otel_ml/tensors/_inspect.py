"""Questions about an array of any framework, and its raw values."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_ml.tensors import jax_arrays
from otel_ml.tensors._numpy_values import from_objects, is_masked
from otel_ml.tensors._sources import as_numpy, is_scipy_sparse, is_tensor, type_name
from otel_ml.tensors._uncompiled import uncompiled
from otel_ml.tensors._values import check_dense_size


@uncompiled
def has_data(array: object) -> bool:
    """False for a tensor that is only a shape: meta, fake, lazy, or with its memory released."""
    if not is_tensor(array):
        return True
    from otel_ml.tensors import _torch_layouts

    return _torch_layouts.has_data(array)


def is_shard(array: object) -> bool:
    """Whether this process holds only a part of it, which is then all that the other functions see."""
    if not is_tensor(array):
        return jax_arrays.is_array(array) and jax_arrays.is_shard(array)
    from otel_ml.tensors import _torch_layouts

    return _torch_layouts.is_shard(array)


@uncompiled
def shape_of(array: object) -> tuple[int, ...]:
    """The shape of what this process holds. A nested tensor's is that of its rows, packed or padded."""
    if is_tensor(array):
        from otel_ml.tensors import _torch_layouts

        return _torch_layouts.shape_of(array)
    if jax_arrays.is_array(array) and not jax_arrays.is_plain(array):
        return as_numpy(array).shape
    try:
        return tuple(map(int, array.shape))  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError):
        return as_numpy(array).shape


@uncompiled
def to_numpy(array: Any) -> NDArray[Any]:
    """A C-contiguous host copy, in one of NumPy's own types. Masked values become NaN.

    Raises ValueError for a tensor without data, and for a sparse array of more than 2**23 values.
    """
    if is_tensor(array):
        from otel_ml.tensors import _torch_values

        return _torch_values.to_numpy(array)
    if is_scipy_sparse(array):
        check_dense_size(array.shape)
        array = array.toarray()
    source = as_numpy(array)
    mask = np.ma.getmaskarray(source) if is_masked(source) else None
    source = np.asarray(source)
    if source.dtype.kind in "OT":
        source = _from_objects(source, type_name(array), mask)
    with np.errstate(all="ignore"):
        result = np.array(source, _native(source.dtype, type_name(array)), order="C")
    if mask is not None and mask.any() and result.dtype.kind not in "SU":
        result = result if result.dtype.kind in "fc" else result.astype(np.float64)
        result[mask] = np.nan
    return result


def _from_objects(array: NDArray[Any], owner: str, mask: NDArray[Any] | None) -> NDArray[Any]:
    for text in (str, bytes):
        if array.size and all(isinstance(item, text) for item in array.flat):
            return np.array(array.tolist(), text)
    return from_objects(array, owner, mask)


def _native(dtype: np.dtype[Any], owner: str) -> np.dtype[Any]:
    if dtype.kind in "biufcSU" and dtype.type.__module__ == "numpy":
        return dtype.newbyteorder("=")
    for wider in (np.int8, np.float32, np.complex64):
        if dtype.names is None and np.can_cast(dtype, wider):
            return np.dtype(wider)
    raise TypeError(f"expected an array of numbers or text, not {owner} of {dtype}")
