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
