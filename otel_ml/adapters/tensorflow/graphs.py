"""Bring notes out of `tf.function`.

Their tensors become further outputs of the one trace that is made anyway. TensorFlow hands the program only
the outputs that it returned, so the function needs nothing of ours to be called, saved or loaded. No output
can leave a `tf.while_loop` or `tf.cond`, so from there the notes come by a callback.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from otel_ml._cost import measured
from otel_ml._faults import warn_once
from otel_ml.adapters.base import Patches
from otel_ml.adapters.keras import hearing
from otel_ml.adapters.keras.hearing import Board, Listener, Postpone, Relay, safely
from otel_ml.adapters.keras.notes import PROBES, Kind, Note
from otel_ml.adapters.keras.packing import Packing
from otel_ml.adapters.tensorflow import lean, private
from otel_ml.adapters.tensorflow.retraces import Retraces
from otel_ml.adapters.wrapping import wrap
from otel_ml.telemetry.stamps import DATA, now

Original = Callable[..., Any]
_TRACE = "_otel_ml_trace"
_ONLY_INFERENCE = {Kind.MODEL, Kind.TENSOR, Kind.METRIC}
_WORTH_A_CALLBACK = {Kind.BATCH, Kind.BACKWARD, Kind.UPDATE, Kind.SUMMARY}


@dataclass
class _Trace:
    """It lives on its graph, and so exactly as long."""

    notes: list[Note] = field(default_factory=list)  # While it is traced.
    expected: list[Note] = field(default_factory=list)  # Without values, and with those that are relayed.
    relays: bool = False
    loops: bool = False  # Some of those end turns of a loop.
    packing: Packing | None = None
    further: list[Any] = field(default_factory=list)  # Outputs, until the graph becomes a function.
    first_output = 0
    scalars: slice | None = None  # Of the outputs, if every note comes by them.
    sealed: bool = False  # It trains, but its outputs had to stay as they were.
    ordinary_calls = 0
    lean_after: int | None = lean.SOON
    shortcut: lean.Lean | None = None


class _Here(threading.local):
    called = False  # The next trace is for a call, and not for `tf.data` or `get_concrete_function`.
    within_call = False  # Such a trace is under way.
    outputs: Sequence[Any] | None = None
    fetching = False
    # To be told of the function, once the call that traced it ends.
    traced: Callable[[Any], None] | None = None


_here = _Here()
retraces: Retraces | None = None


def install(patches: Patches) -> bool:
    if Board.tensorflow_tracer is not None:
        return Board.tensorflow_tracer is _tracer
    if private.Iterator is not None:
        wrap(patches, private.Iterator, "__next__", _fetch)
        wrap(patches, private.Iterator, "get_next_as_optional", _fetch)
    if not private.can_read_traces():
        patches.replace(
            Board, "tensorflow_tracer", staticmethod(lambda: None if tf.executing_eagerly() else [])
        )
        return False
    patches.replace(Board, "tensorflow_tracer", staticmethod(_tracer))
    wrap(patches, private.Function, "__call__", _call)
    wrap(patches, private.func_graph, "func_graph_from_py_func", _trace)
    make = private.ConcreteFunction.from_func_graph.__func__
    patches.replace(private.ConcreteFunction, "from_func_graph", classmethod(_concrete(make)))
    wrap(patches, private.ConcreteFunction, "_call_flat", _run)
    wrap(patches, private.FunctionType, "pack_output", _pack_output)
    if hasattr(private.vectorizing, "_pfor_impl"):
        wrap(patches, private.vectorizing, "_pfor_impl", _vectorize)
    return True


def say_unreadable() -> None:
    effect = "gradients and custom loops inside `tf.function` are not recorded"
    warn_once(
        ("tensorflow", "traces"), f"tensorflow {tf.__version__} has no traces that we can read, so {effect}"
    )


def _say_sealed() -> None:
    warn_once(
        ("tensorflow", "sealed"),
        "a training function that was first traced by `get_concrete_function` gives no loss or gradients",
    )


def is_left_alone() -> bool:
    """TensorFlow 1's graphs, and what is traced for a SavedModel."""
    saving = private.is_saving is not None and private.is_saving()
    return saving or not tf.compat.v1.executing_eagerly_outside_functions()


def _tracer() -> list[Note] | None:
    if tf.executing_eagerly():
        return None
    return [] if is_left_alone() else _trace_of(tf.compat.v1.get_default_graph()).notes


def _trace_of(graph: Any) -> _Trace:
    trace: _Trace = getattr(graph, _TRACE, None) or _Trace()
    setattr(graph, _TRACE, trace)
    return trace


def _call(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    before, _here.called = _here.called, True
    try:
        return original(*args, **kwargs)
    finally:
        _here.called = before
        if _here.traced is not None and not _here.within_call:
            traced, _here.traced = _here.traced, None
            safely(traced, args[0])


def _trace(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    in_call, within = _here.called, _here.within_call
    called = in_call and not tf.config.functions_run_eagerly()
    outer = tf.compat.v1.get_default_graph()
    if called and retraces is not None and _here.traced is None and tf.executing_eagerly():
        _here.traced = safely(retraces.trace_begins)
    # AutoGraph makes a function of `tf.data`'s from the body of a loop over a dataset.
    is_body = private.is_control_flow(kwargs.get("func_graph")) or (within and not called)
    if is_body and len(args) > 1 and not is_left_alone():
        args = (args[0], _relaying(args[1]), *args[2:])
    _here.called, _here.within_call = False, within or called
    try:
        graph = original(*args, **kwargs)
    finally:
        _here.called, _here.within_call = in_call, within
    if (trace := getattr(graph, _TRACE, None)) is not None:
        safely(_finish, graph, trace, called)
        if is_body and (trace.relays or private.is_control_flow(graph)):
            safely(_pass_up, trace, _trace_of(outer))
    return graph


def _vectorize(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """`tf.vectorized_map` traces one example as a pattern. Its tensors would be computed only for us."""
    traced = _tracer() or []
    before = len(traced)
    try:
        return original(*args, **kwargs)
    finally:
        del (_tracer() or [])[before:]


def _finish(graph: Any, trace: _Trace, called: bool) -> None:
    taken, trace.notes = _without_terms(trace.notes), []
    if not any(note.kind in _WORTH_A_CALLBACK for note in taken):
        taken = [note for note in taken if note.kind not in PROBES]
    trace.expected += [Note(note.kind, note.about) for note in taken]
    # Whoever asks for a concrete function may look at its outputs, and a model's may be exported.
    serves = all(note.kind in _ONLY_INFERENCE for note in taken) and hearing.here.listener is None
    trace.sealed = not (called or trace.relays) and any(note.kind is Kind.BACKWARD for note in taken)
    if called and not serves:
        trace.packing, trace.first_output = Packing(taken, tf.is_symbolic_tensor), len(graph.outputs)
        if not trace.relays and len(trace.expected) == len(taken):
            trace.scalars = slice(trace.first_output, trace.first_output + trace.packing.scalar_count)
        with graph.as_default():
            trace.further = [_as_output(each) for each in trace.packing.take_values()]


def _without_terms(notes: list[Note]) -> list[Note]:
    """A loss that is known whole needs none. To read them can change how TensorFlow rounds their sum."""
    is_whole = any(note.kind in (Kind.BACKWARD, Kind.TRACKED) for note in notes)
    return [note for note in notes if not (is_whole and note.kind is Kind.CRITERION)]


def _concrete(original: Original) -> Original:
    def from_func_graph(kind: type, graph: Any, function_type: Any, *args: Any, **kwargs: Any) -> Any:
        if (trace := getattr(graph, _TRACE, None)) is not None and trace.further:
            further, trace.further = trace.further, []
            specs = [tf.TensorSpec(each.shape, each.dtype) for each in further]
            if safely(private.add_outputs, function_type, specs):
                graph.outputs += further
            else:
                trace.packing = None
                say_unreadable()
        return original(kind, graph, function_type, *args, **kwargs)

    return from_func_graph


def _as_output(tensor: Any) -> Any:
    with tf.device(tensor.device):
        return tf.identity(tf.stop_gradient(tensor))


def _pass_up(inner: _Trace, outer: _Trace) -> None:
    outer.expected += inner.expected
    outer.relays |= inner.relays
    outer.loops |= inner.loops


def _relaying(body: Original) -> Original:
    def relaying(*args: Any, **kwargs: Any) -> Any:
        result = body(*args, **kwargs)
        graph = tf.compat.v1.get_default_graph()
        if (trace := getattr(graph, _TRACE, None)) is not None:
            safely(_relay, graph, trace)
        return result

    return relaying


def _relay(graph: Any, trace: _Trace) -> None:
    worthwhile = any(note.kind in _WORTH_A_CALLBACK for note in trace.notes)
    if not worthwhile or private.is_in_xla(graph):
        return
    packing = Packing(_without_terms(trace.notes), tf.is_symbolic_tensor)
    loops = private.is_in_loop(graph) or not private.is_control_flow(graph)
    values, relay = packing.take_values(), Relay(packing, ends_turn=loops)
    trace.relays, trace.loops = True, trace.loops or loops
    with tf.control_dependencies([each for each in graph.get_operations() if private.is_stateful(each)]):
        wanted = tf.numpy_function(relay.scalars, values[: packing.scalar_count], tf.bool)
    wanted.set_shape(())
    tf.cond(wanted, lambda: tf.numpy_function(relay.everything, values, tf.bool), lambda: tf.constant(False))


def _pack_output(original: Original, function_type: Any, flat_values: Any) -> Any:
    if _here.outputs is not None:
        _here.outputs = flat_values
    return original(function_type, flat_values)


def _run(original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace: _Trace | None = getattr(function.graph, _TRACE, None)
    if trace is None or not trace.expected:
        return original(function, *args, **kwargs)
    eager = tf.executing_eagerly()
    listener = hearing.listener() if eager else None
    postpone = None
    if listener is not None:
        if trace.scalars is not None and trace.packing is not None:
            postpone = listener.postponer(trace.packing)
        if postpone is None:
            safely(listener.expect, trace.expected, trace.loops)
            if trace.sealed:
                _say_sealed()
        elif (
            shortcut := trace.shortcut or safely(_shortcut, trace, function)
        ) and not private.may_be_taped():
            result, values = shortcut(*args, **kwargs)
            postpone(shortcut.digest, values)
            return result
    before, start = (_here.outputs, Relay.listener), now()
    _here.outputs = ()
    if trace.relays and eager:
        Relay.listener = listener
    try:
        result = original(function, *args, **kwargs)
        outputs = _here.outputs
    except BaseException as error:
        if listener is not None:
            safely(listener.fail, error)
        raise
    finally:
        _here.outputs = before[0]
        if trace.relays and eager:
            Relay.listener = before[1]
    if listener is not None:
        safely(_tell, listener, trace, outputs, postpone)
        if hearing.here.listener is None and _only_infers(trace):
            safely(lambda: listener.inferred(start, now(), _batch_size(args[0] if args else ())))
    elif not eager and not is_left_alone():
        safely(_nest, trace, outputs)
    return result


def _only_infers(trace: _Trace) -> bool:
    return not trace.relays and all(
        note.kind in _ONLY_INFERENCE or note.kind is Kind.CRITERION for note in trace.expected
    )


def _batch_size(inputs: Sequence[Any]) -> int | None:
    """The length of a call's first argument that is no scalar."""
    return next((each.shape[0] for each in inputs if each.shape.rank), None)


def _shortcut(trace: _Trace, function: Any) -> lean.Lean | None:
    """Counts an ordinary call, and makes the lean function when its time has come."""
    trace.ordinary_calls += 1
    if trace.lean_after is not None and trace.ordinary_calls > trace.lean_after and trace.packing is not None:
        trace.lean_after = None  # Should the rest fail.
        with measured():
            if (wait := lean.steps_before(function)) is not None and trace.ordinary_calls > wait:
                trace.shortcut = lean.make(function, trace.packing, trace.first_output)
            else:
                trace.lean_after = wait
    return trace.shortcut


def _tell(listener: Listener, trace: _Trace, outputs: Sequence[Any], postpone: Postpone | None) -> None:
    if postpone is not None and trace.packing is not None and trace.scalars is not None:
        postpone(trace.packing, outputs[trace.scalars])
    else:
        listener.take(_notes_in(trace, outputs, listener.wants_tensors))


def _notes_in(trace: _Trace, outputs: Sequence[Any], tensors: bool) -> list[Note]:
    if trace.packing is None:
        return [] if trace.relays else trace.expected
    given = trace.packing.unpack(outputs[trace.first_output :], tensors)
    # What XLA's control flow kept to itself is known to happen, though not with what values.
    return given if trace.relays else trace.expected[: len(trace.expected) - len(given)] + given


def _nest(inner: _Trace, outputs: Sequence[Any]) -> None:
    """A function was called while another is traced."""
    outer, given = _trace_of(tf.compat.v1.get_default_graph()), _notes_in(inner, outputs, True)
    outer.notes += given
    if inner.relays:
        outer.expected += inner.expected[: len(inner.expected) - len(given)]
        outer.relays, outer.loops = True, outer.loops or inner.loops


def _fetch(original: Original, iterator: Any) -> Any:
    if _here.fetching or not tf.executing_eagerly() or (listener := hearing.listener()) is None:
        return original(iterator)
    _here.fetching, start = True, now()
    try:
        batch = original(iterator)
    except StopIteration:
        safely(listener.data_ends)
        raise
    finally:
        _here.fetching = False
    safely(listener.stamp, DATA, start, now())
    return batch
