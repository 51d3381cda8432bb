"""Any backend's tensors and variables as the recorder reads them. It imports no framework."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from otel_ml.adapters.keras import private
from otel_ml.adapters.keras.notes import Rows

MAX_LEAVES = 64


def number(value: Any) -> float:
    if value.__class__ is float:
        return value
    value = private.on_host(value)
    return float(value.item() if hasattr(value, "item") else value)


def readable(value: Any) -> Any:
    """None for a variable that has no value now."""
    if hasattr(value, "path"):
        value = private.value_of(value)
    if hasattr(value, "read_value"):
        value = value.read_value()
    return private.on_host(value)


def as_numpy(value: Any) -> Any:
    """For a few values of any backend's. NumPy has no bfloat16."""
    value = private.on_host(value)
    return value.detach().float().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)


def dense_or_sparse(gradient: Any, shape: tuple[int, ...]) -> Any:
    """Sparse rows stay sparse, as a matrix, so that a large embedding costs only the rows in use."""
    if not isinstance(gradient, Rows):
        return readable(gradient)
    values, indices = np.asarray(readable(gradient.values)), np.asarray(readable(gradient.indices))
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    try:
        from scipy.sparse import coo_matrix  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        coo_matrix = None
    if coo_matrix is None or len(shape) != 2:
        dense = np.zeros(shape, values.dtype)
        np.add.at(dense, indices, values)
        return dense
    places = np.repeat(indices, shape[1]), np.tile(np.arange(shape[1]), len(indices))
    return coo_matrix((values.ravel(), places), shape).tocsr()


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors in a nest of lists and dicts: `name` for a lone one, else `name_0` or `name_key`."""
    if isinstance(value, list | tuple) and len(value) == 1:
        yield from leaves(name, value[0])
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, each in list(items)[:MAX_LEAVES]:
            yield from leaves(f"{name}_{key}", each)
    elif hasattr(value, "shape") and _holds_numbers(value):
        yield name, value


def first_array(value: Any) -> Any:
    if isinstance(value, Mapping | list | tuple):
        found = map(first_array, value.values() if isinstance(value, Mapping) else value)
        return next((each for each in found if each is not None), None)
    return value if hasattr(value, "shape") else None


def size(variable: Any) -> int:
    return math.prod(variable.shape) if None not in variable.shape else 0


def _holds_numbers(array: Any) -> bool:
    dtype = getattr(array, "dtype", None)
    name = str(getattr(dtype, "name", dtype))
    is_dense = not hasattr(array, "flat_values") and not hasattr(array, "dense_shape")
    return is_dense and any(kind in name for kind in ("float", "int", "bool", "complex"))
