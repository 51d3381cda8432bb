"""What we use of TensorFlow that is not public. Each is None where it has moved."""

from __future__ import annotations

import sys
import threading
from functools import reduce
from typing import Any


def _find(module: str, path: str = "") -> Any:
    found: Any = sys.modules.get(f"tensorflow.python.{module}")
    return reduce(lambda owner, name: getattr(owner, name, None), path.split(), found)


func_graph = _find("framework.func_graph")
vectorizing = _find("ops.parallel_for.control_flow_ops")
Function = _find("eager.polymorphic_function.polymorphic_function", "Function")
ConcreteFunction = _find("eager.polymorphic_function.concrete_function", "ConcreteFunction")
FunctionType = _find("eager.polymorphic_function.concrete_function", "function_type_lib FunctionType")
Iterator = _find("data.ops.iterator_ops", "OwnedIterator")
is_saving = _find("saved_model.save_context", "in_save_context")
is_in_xla = _find("ops.control_flow_util", "GraphOrParentsInXlaContext")
may_be_taped = _find("eager.record", "could_possibly_record")
_from_graph = _find("eager.polymorphic_function.atomic_function", "from_func_graph")
_summaries = _find("ops.summary_ops_v2", "_summary_state")


def can_read_traces() -> bool:
    hooks = [(func_graph, "func_graph_from_py_func"), (FunctionType, "pack_output")]
    hooks += [(ConcreteFunction, "from_func_graph"), (ConcreteFunction, "_call_flat")]
    return None not in (Function, is_saving, is_in_xla) and all(hasattr(*each) for each in hooks)


def add_outputs(function_type: Any, specs: list[Any]) -> bool:
    """Calls ask the runtime for these too, while the structure that the program gets stays as it is."""
    wanted = [*function_type.flat_outputs, *specs]
    function_type._cached_flat_outputs = wanted
    return len(function_type.flat_outputs) == len(wanted)


def can_copy(function: Any) -> bool:
    """False also if it is for XLA."""
    attributes = getattr(function, "_attrs", None)
    if attributes is None or None in (may_be_taped, _from_graph) or not hasattr(function.graph, "_functions"):
        return False
    return not getattr(attributes.get("_XlaMustCompile"), "b", False)


def with_outputs(function: Any, kept: int, further: Any, spec: Any) -> Any:
    """Another function of the same graph, with its first outputs and one more. Call its `call_flat`."""
    graph, function_type = function.graph, FunctionType([])
    function_type._cached_flat_outputs = [*function.function_type.flat_outputs[:kept], spec]
    before, graph.outputs = graph.outputs, [*graph.outputs[:kept], further]
    try:
        return _from_graph(function.name + b"_lean", graph, function._attrs, function_type)
    finally:
        graph.outputs = before


def graphs_called_by(graph: Any) -> list[Any]:
    return [each.graph for each in graph._functions.values()]


def is_control_flow(graph: Any) -> bool:
    return bool(getattr(graph, "is_control_flow_graph", False))


def is_in_loop(graph: Any) -> bool:
    while is_control_flow(graph):
        if type(graph).__name__ == "WhileBodyFuncGraph":
            return True
        graph = graph.outer_graph
    return False


def is_stateful(operation: Any) -> bool:
    return bool(getattr(operation, "_is_stateful", True))


def has_summary_writer() -> bool:
    return getattr(_summaries, "writer", True) is not None


def is_replica_thread() -> bool:
    return type(threading.current_thread()).__name__ == "_MirroredReplicaThread"
