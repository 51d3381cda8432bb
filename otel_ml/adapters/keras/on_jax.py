"""Bring notes out of Keras's jitted steps: as further outputs, or from within a scan, by callback."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import get_opaque_trace_state

from otel_ml.adapters.keras import hearing
from otel_ml.adapters.keras.hearing import Relay, safely
from otel_ml.adapters.keras.notes import Kind, Note
from otel_ml.adapters.keras.packing import Packing
from otel_ml.adapters.keras.taps import Taps
from otel_ml.telemetry.stamps import DATA, now

Function = Callable[..., Any]


class _Tracing(threading.local):
    notes: list[Note] | None = None
    state: Any = None


_tracing = _Tracing()


def tracer() -> list[Note]:
    """Within a further transformation, such as `grad`, values cannot leave, and the notes are let go."""
    mine = _tracing.notes is not None and get_opaque_trace_state() == _tracing.state
    return _tracing.notes if mine else []  # type: ignore[return-value]


@jax.tree_util.register_pytree_node_class
class _Parcel:
    """A step's logs and its notes' values. Their packing is static, so each compilation keeps its own."""

    def __init__(self, logs: Any, values: list[Any], packing: Packing) -> None:
        self.logs, self.values, self.packing = logs, values, packing

    def tree_flatten(self) -> tuple[Any, Packing]:
        return (self.logs, self.values), self.packing

    @classmethod
    def tree_unflatten(cls, packing: Packing, children: Any) -> _Parcel:
        return cls(children[0], children[1], packing)


def make_function(make: Function, model: Any, step: Function, taps: Taps, *, scores: bool) -> Function:
    """`make` is Keras's own way from a step to a function of the state and an iterator."""
    looped = model.steps_per_execution > 1
    function = make(_tapped(step, model, taps, looped) if scores else step)

    def run(state: Any, iterator: Iterator[Any]) -> Any:
        listener = hearing.listener()
        if listener is None:
            outputs, state = function(state, iterator)
            return outputs.logs if isinstance(outputs, _Parcel) else outputs, state
        before, Relay.listener = Relay.listener, listener
        try:
            outputs, state = function(state, _timed(iterator, listener, None if scores else taps))
            if looped and scores:
                jax.block_until_ready(outputs)
                jax.effects_barrier()
        finally:
            Relay.listener = before
        if isinstance(outputs, _Parcel):
            safely(listener.take, outputs.packing.unpack(outputs.values, listener.wants_tensors))
            outputs = outputs.logs
        return outputs, state

    return run


def _timed(iterator: Iterator[Any], listener: hearing.Listener, taps: Taps | None) -> Iterator[Any]:
    start = now()
    for data in iterator:
        safely(listener.stamp, DATA, start, now())
        if taps is not None and listener.wants_tensors:
            inputs = data[0] if isinstance(data, tuple | list) else data
            safely(listener.take, list(taps.named(True, "inputs", inputs)))
        yield data


def _tapped(step: Function, model: Any, taps: Taps, looped: bool) -> Function:
    @functools.wraps(step)
    def tapped(state: Any, data: Any) -> Any:
        before = _tracing.notes, _tracing.state
        taken: list[Note] = []
        _tracing.notes, _tracing.state = taken, get_opaque_trace_state()
        try:
            logs, new_state = step(state, data)
            taps.batch_done(data)
        finally:
            _tracing.notes, _tracing.state = before
        if not looped:
            packing = Packing(taken, _is_array)
            return _Parcel(logs, packing.take_values(), packing), new_state
        safely(_relay, [*_weights(model, state), *taken])
        return logs, new_state

    return tapped


def _weights(model: Any, state: Any) -> Iterator[Note]:
    """Within an execution the variables are empty, and only the state has their values."""
    weights = set(map(id, model.weights))
    for variables, values in zip(
        (model.trainable_variables, model.non_trainable_variables), state, strict=False
    ):
        pairs = [pair for pair in zip(variables, values, strict=False) if id(pair[0]) in weights]
        yield Note(
            Kind.WEIGHTS, tuple(weakref.ref(each) for each, _ in pairs), (), [each for _, each in pairs]
        )


def _relay(taken: list[Note]) -> None:
    packing = Packing(taken, _is_array)
    values, relay = packing.take_values(), Relay(packing, ends_turn=True)

    def send(receiver: Function, *values: Any) -> Any:
        def receive(*arrived: Any) -> Any:
            return np.bool_(receiver(*map(np.asarray, arrived)))

        return io_callback(receive, jax.ShapeDtypeStruct((), bool), *values, ordered=jax.device_count() == 1)

    wanted = send(relay.scalars, *values[: packing.scalar_count])
    jax.lax.cond(wanted, lambda: send(relay.everything, *values), lambda: False)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array)
