"""Questions about a finished graph. Nothing is ever added to one: that would shift its ops' random seeds."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

_UPDATE = re.compile(r"(?:Resource)?(?:Sparse)?Apply(?:Keras)?(\w+?)(?:V2|WithAmsgrad)?")
_STATE = {"Const", "ReadVariableOp", "VariableV2", "Enter", "RefEnter"}
_JOINS = {"Merge", "RefMerge", "Exit", "RefExit"}


class Gradient(NamedTuple):
    """The tensors to fetch for one variable's gradient. None stands for a part that it has not."""

    values: Any
    rows: Any = None  # The indices of a sparse one.
    scale: Any = None  # What the loss was multiplied by.


class Update(NamedTuple):
    """An optimizer's fused op for one variable."""

    optimizer: str
    inputs: dict[str, Any]

    @property
    def gradient(self) -> Gradient:
        return Gradient(self.inputs.get("grad", self.inputs.get("delta")), self.inputs.get("indices"))


def elements(graph: Any, fetches: Any) -> list[Any]:
    """The tensors and ops of a nest of fetches."""
    parts = (
        tf.nest.flatten(each, expand_composites=not isinstance(each, tf.Variable)) for each in flat(fetches)
    )
    return [graph.as_graph_element(each) for part in parts for each in part if each is not None]


def flat(nest: Any) -> list[Any]:
    return list(tf.nest.flatten(nest))


def needed_by(wanted: Iterable[Any]) -> dict[Any, None]:
    """The ops that run for these tensors and ops, as an ordered set."""
    found: dict[Any, None] = {}
    waiting = [each if isinstance(each, tf.Operation) else each.op for each in wanted]
    while waiting:
        if (op := waiting.pop()) not in found:
            found[op] = None
            waiting += _before(op)
    return found


def is_numeric(tensor: Any) -> bool:
    kind = tensor.dtype
    return bool(kind.is_floating or kind.is_integer or kind.is_bool or kind.is_complex)


def always_run(graph: Any, ops: Collection[Any]) -> dict[Any, None]:
    """Without those of TensorFlow 1's branches and loops: to fetch from a branch not taken is an error."""
    waiting = [op for op in ops if op.type in ("Switch", "RefSwitch")]
    followers: dict[Any, list[Any]] = {}
    for op in ops if waiting else ():
        for earlier in _before(op):
            followers.setdefault(earlier, []).append(op)
    doubtful = set()
    while waiting:
        op = waiting.pop()
        if op not in doubtful and not (op.type in _JOINS and graph.is_fetchable(op)):
            doubtful.add(op)
            waiting += followers.get(op, ())
    return {op: None for op in ops if op not in doubtful and graph.is_fetchable(op)}


def activations(ops: Iterable[Any]) -> Iterator[Any]:
    outputs = (each for op in ops if op.type not in _STATE for each in op.outputs)
    # An op that assigns to an old-style variable returns the variable itself.
    return (each for each in outputs if is_numeric(each) and each.dtype == each.dtype.base_dtype)


def updates(ops: Iterable[Any]) -> dict[str, Update]:
    """By the variable's name."""
    found = {}
    for op in ops:
        if "Apply" in op.type and (match := _UPDATE.fullmatch(op.type)):
            inputs = {arg.name: each for arg, each in zip(op.op_def.input_arg, op.inputs, strict=False)}
            found[op.inputs[0].name] = Update(match[1], inputs)
    return found


def scale_of(target: Any, loss: Any) -> Any:
    """The factor, if `target` is the loss times a scalar."""
    if target.op.type == "Mul":
        for one, other in (tuple(target.op.inputs), tuple(target.op.inputs)[::-1]):
            if one is loss and other.shape.rank == 0:
                return other
    return None


def evaluated_losses(graph: Any, ops: Iterable[Any]) -> list[Any]:
    """Each replica's. `evaluate` makes its last metric the loss's mean, and adds these to its total."""
    totals = graph.get_collection(tf.compat.v1.GraphKeys.METRIC_VARIABLES)[-2:-1]
    names = {each.name for total in totals for each in getattr(total, "values", [total])}
    return [op.inputs[1] for op in ops if op.type.startswith("AssignAdd") and op.inputs[0].name in names]


def densified(values: Any, rows: Any, shape: tuple[int, ...]) -> Any:
    """The rows that no index names are never written to, and so take no memory."""
    dense = np.zeros(shape, values.dtype)
    np.add.at(dense, rows, values)
    return dense


def _before(op: Any) -> list[Any]:
    return [*(each.op for each in op.inputs), *op.control_inputs]
