"""JAX's arrays. It is never imported here: whoever has one of them has imported it already."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TRACED = (
    "it is a JAX tracer, which has no values under jit, grad or vmap; "
    "return it from that function, and save it outside"
)


def is_array(array: object) -> bool:
    """Tracers count too. The test is of its type, so nothing of the array's own runs."""
    kind = type(array)
    return issubclass(kind, getattr(sys.modules.get("jax"), "Array", ())) or is_tracer(array)


def is_tracer(array: object) -> bool:
    return issubclass(type(array), getattr(sys.modules.get("jax.core"), "Tracer", ()))


def is_shard(array: Any) -> bool:
    return not (is_tracer(array) or array.is_fully_addressable or array.is_fully_replicated)


def is_plain(array: Any) -> bool:
    """Whether its values are all here, and have the shape that it gives: a random key's do not."""
    check_readable(array)
    return isinstance(array.dtype, np.dtype) and not is_shard(array)


def check_readable(array: Any) -> None:
    if is_tracer(array):
        raise TypeError(_TRACED)
    if array.is_deleted():
        raise TypeError("its JAX buffer was donated or deleted; save it before the call that takes it")


def as_numpy(array: Any) -> NDArray[Any]:
    """A random key becomes its bits, and an array that spans processes a row of this one's values."""
    check_readable(array)
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():  # Or it would become part of a function being traced.
            array = jax.random.key_data(array)
    with jax.transfer_guard_device_to_host("allow"):
        return local_values(array) if is_shard(array) else np.asarray(array)


def local_values(array: Any) -> NDArray[Any]:
    """Of the pieces on this process's devices, each once."""
    pieces = {str(shard.index): shard.data for shard in array.addressable_shards}
    return np.concatenate([np.ravel(np.asarray(piece)) for piece in pieces.values()])


def is_number(value: Any) -> bool:
    """Whether it is a JAX array of one real number. Raises TypeError if its values cannot be had."""
    return is_array(value) and is_plain(value) and value.size == 1 and value.dtype.kind != "c"


def as_float(number: Any) -> float:
    """By `__array__`, which is several times quicker than `float` and takes any number of axes."""
    check_readable(number)
    try:
        return float(np.asarray(number).item())
    except RuntimeError:  # The program may have a guard against transfers.
        return float(as_numpy(number).item())


def copy_if_unfinished(value: Any) -> Any | None:
    """While JAX is still computing a number, a copy that is ours to read later.

    The program may donate the original before then. The copy is queued, and involves one device.
    """
    if value.is_ready() or is_transforming():
        return None
    try:
        return _copier()(value.addressable_data(0))
    except RuntimeError:  # The program forbids compiling just now.
        return None


@functools.cache
def _copier() -> Any:
    jax = sys.modules["jax"]
    return jax.jit(jax.numpy.copy)


def is_transforming() -> bool:
    """Whether this thread is inside a function that JAX traces, for `jit`, `grad`, `vmap` or the like."""
    return bool(_traces())


def is_compiling() -> bool:
    """Whether JAX is tracing a function to compile it, so that its Python does not run at each call."""
    return "DynamicJaxprTrace" in _traces()


def _traces() -> list[str]:
    """The kinds of those under way. This is private to JAX, and none are seen if it has moved."""
    context = getattr(sys.modules.get("jax._src.core"), "trace_ctx", None)
    trace, kinds = getattr(context, "trace", None), []
    while trace is not None and (kind := type(trace).__name__) != "EvalTrace":
        kinds.append(kind)
        trace = getattr(trace, "parent_trace", None)
    return kinds
