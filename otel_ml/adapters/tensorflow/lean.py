"""A second function from a step's one trace, for the steps whose tensors nobody wants.

Gradients that must outlive a step cannot be computed in place, and push the rest out of the caches. This
function gives out one short vector instead, and TensorFlow prunes whatever only the other outputs need.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from otel_ml.adapters.keras.digest import Digest, digest
from otel_ml.adapters.keras.packing import Packing
from otel_ml.adapters.tensorflow import private

# TensorFlow optimises it on its first call, which takes as long as some 400 steps then save. For a small
# graph that is too short to notice. Others wait until the training has shown that it is a long one.
SOON, LATE = 8, 500  # Ordinary steps.
_SMALL, _LARGEST = 1000, 20_000  # Operations.

# Other operations may keep state in their kernels, as `tf.random.normal` does, and each function has its own.
_SHARES_ITS_STATE = re.compile(
    r".*VariableOp|VariableShape|Resource.*|LookupTable.*|Assert|PrintV2|If|While|Case|StatefulPartitionedCall"
)


class Lean:
    def __init__(self, function: Any, first_output: int, digest: Digest, vector: Any) -> None:
        self.digest, spec = digest, tf.TensorSpec(vector.shape, vector.dtype)
        self._call = private.with_outputs(function, first_output, vector, spec).call_flat
        self._structure = function.function_type.output.from_tensors

    def __call__(self, inputs: Sequence[Any], captured_inputs: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """What the function returns, and a list of the vector."""
        outputs = self._call(*inputs, *captured_inputs)
        return self._structure(iter(outputs)), outputs[-1:]


def steps_before(function: Any) -> int | None:
    """How many ordinary steps to wait for. None if the function is to stay the only one.

    That is so under XLA, which would compile again, and beside an accelerator, which would be waited for.
    """
    on_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    if not on_cpu or not private.can_copy(function):
        return None
    operations = list(_operations(function.graph))
    stateful = {each.type for each in operations if private.is_stateful(each)}
    if len(operations) > _LARGEST or not all(map(_SHARES_ITS_STATE.fullmatch, stateful)):
        return None
    return SOON if len(operations) <= _SMALL else LATE


def make(function: Any, packing: Packing, first_output: int) -> Lean | None:
    graph = function.graph
    with graph.as_default():
        if (found := digest(packing.unpack(graph.outputs[first_output:], tensors=False), _terms_of)) is None:
            return None
        vector = _stacked(found[1])
    return Lean(function, first_output, found[0], vector)


def _stacked(terms: list[Any]) -> Any:
    """Python's own floats are doubles too."""
    wide = any(isinstance(each, float) or getattr(each, "dtype", None) == tf.float64 for each in terms)
    kind = tf.float64 if wide else tf.float32
    return tf.stack(
        [tf.cast(each, kind) if tf.is_tensor(each) else tf.constant(each, kind) for each in terms]
    )


def _operations(graph: Any) -> Iterator[Any]:
    graphs, waiting = {graph}, [graph]
    while waiting:
        yield from (current := waiting.pop()).get_operations()
        waiting += (new := set(private.graphs_called_by(current)) - graphs)
        graphs |= new


def _terms_of(vector: Any) -> list[Any]:
    """Those that it was stacked from, if they are in sight: each operation that is spared counts."""
    operation = vector.op
    while operation.type in ("Identity", "StopGradient"):
        operation = operation.inputs[0].op
    return list(operation.inputs if operation.type == "Pack" else tf.unstack(vector))
