"""Tell what kind of array something is, without importing its framework."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from otel_ml.tensors import _numpy_values, jax_arrays
from otel_ml.tensors._dlpack import from_dlpack
from otel_ml.tensors._values import Values

if TYPE_CHECKING:
    import torch


def is_tensor(array: object) -> TypeGuard[torch.Tensor]:
    # Another thread may be halfway through importing torch, so its attributes are not taken for granted.
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_scipy_sparse(array: object) -> bool:
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and bool(issparse(array))


@contextlib.contextmanager
def values_of(array: Any) -> Iterator[Values]:
    """Open any array for reading on the host."""
    with np.errstate(all="ignore"):
        if is_tensor(array):
            from otel_ml.tensors import _torch_values

            with _torch_values.values_of(array) as values:
                yield values
        elif is_scipy_sparse(array):
            yield _numpy_values.from_sparse(array)
        else:
            yield _numpy_values.from_dense(as_numpy(array), type_name(array))


def as_numpy(array: Any) -> NDArray[Any]:
    """A dense array as NumPy sees it, without a copy where there can be none."""
    if isinstance(array, np.ndarray):
        return array
    if jax_arrays.is_array(array):
        jax_arrays.check_readable(array)
    try:
        return _convert(array)
    except MemoryError:
        raise
    except Exception as error:  # Each framework refuses with an error of its own.
        raise TypeError(f"cannot read {type_name(array)} as an array: {error}") from error


def type_name(array: object) -> str:
    return type(array).__name__


def _convert(array: Any) -> NDArray[Any]:
    if isinstance(array, list | tuple):
        return _stack(array)
    if is_tensor(array):
        from otel_ml.tensors import _torch_values

        return _torch_values.to_numpy(array)
    if jax_arrays.is_array(array):
        return jax_arrays.as_numpy(array)
    if hasattr(array, "asnumpy"):  # MXNet's. NumPy would run an operator for each element.
        return _convert(array.asnumpy())
    if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
        return _convert(from_dlpack(array))
    try:
        converted: NDArray[Any] = np.asanyarray(array)
    except (TypeError, RuntimeError):  # Arrays on a device refuse to be copied this way.
        if not hasattr(array, "__dlpack__"):
            raise
        return _convert(from_dlpack(array))
    return converted


def _stack(items: list[Any] | tuple[Any, ...]) -> NDArray[Any]:
    """NumPy alone fails on tensors that require gradients, and before 1.24 only warns of ragged lists."""
    if all(issubclass(kind, int | float | complex | np.generic) for kind in set(map(type, items))):
        return np.array(items)
    rows = [_convert(item) for item in items]
    if any(row.shape != rows[0].shape for row in rows):
        raise ValueError("its items differ in shape")
    return np.ma.stack(rows) if any(map(_numpy_values.is_masked, rows)) else np.stack(rows)
