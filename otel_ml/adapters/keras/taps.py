"""Take notes in Keras's optimizers, metrics, losses and layers, on whichever backend."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras

from otel_ml.adapters.base import Patches
from otel_ml.adapters.keras import arrays, hearing, private, probes
from otel_ml.adapters.keras.capture import Capture
from otel_ml.adapters.keras.hearing import Board, Tracer, here, safely
from otel_ml.adapters.keras.notes import Kind, Note, Rows, Update
from otel_ml.adapters.wrapping import argument, wrap
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording import active
from otel_ml.recording.run import MarkedStep
from otel_ml.telemetry.stamps import OPTIMIZER, now

Original = Callable[..., Any]
MAX_MODEL_NAMES = 10_000
_SCORING_METRICS = ("MeanMetricWrapper", "AUC", "Precision", "Recall")  # The first is the base of most.


class Taps:
    def __init__(self, capture: Capture, tracer: Tracer) -> None:
        self._capture, self._tracer = capture, tracer
        self._backend = keras.backend.backend()
        self._wrapped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._activations = probes.Activations()
        self._finds_origin = capture.run.recorder.options.settings.find_origin
        self._only_shapes = private.symbolic_check()
        compiler = getattr(sys.modules.get("torch"), "compiler", None) if self._backend == "torch" else None
        self._in_dynamo: Callable[[], bool] = getattr(compiler, "is_compiling", bool)

    def install(self, patches: Patches) -> None:
        base = private.defining(keras.optimizers.Optimizer, "apply")
        for optimizer in (base, keras.optimizers.LossScaleOptimizer):
            wrap(patches, optimizer, "apply", self._apply)
            if self._backend == "jax":
                wrap(patches, optimizer, "stateless_apply", self._stateless_apply)
        wrap(patches, base, "__init__", self._optimizer_made)
        wrap(patches, keras.metrics.Mean, "update_state", self._mean_updated)
        wrap(patches, keras.losses.Loss, "__call__", self._loss_called)
        wrap(patches, keras.layers.Layer, "__call__", self._layer_called)
        for name in ("save", "save_weights"):
            wrap(patches, keras.Model, name, hearing.timing_checkpoint)
        if self._backend == "tensorflow":
            for name in _SCORING_METRICS:
                wrap(patches, getattr(keras.metrics, name), "update_state", self._metric_updated)
        if self._backend == "jax":  # The model itself is called within `grad`, where no value can leave.
            wrap(patches, private.defining(keras.Model, "compute_metrics"), "compute_metrics", self._scored)

    def batch_done(self, data: Any) -> None:
        inputs = data[0] if isinstance(data, tuple | list) and data else data
        if probes.is_training():
            self._offer(lambda wanted: probes.of_values(None, data))
        self._offer(
            lambda wanted: [*self.named(wanted, "inputs", inputs), Note(Kind.BATCH, None, [_length(inputs)])]
        )

    def _offer(self, make: Callable[[bool], Any]) -> None:
        if not self._in_dynamo() and not self._only_shapes():
            safely(hearing.offer, self._tracer, make)

    def _optimizer_made(self, original: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        safely(Board.optimizers.add, optimizer)

    def _apply(self, original: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Under a strategy, a loss scaler calls its optimizer from other threads.
        if self._in_dynamo() or here.updating or optimizer in self._wrapped:
            return original(optimizer, *args, **kwargs)
        variables = argument(args, kwargs, 1, "trainable_variables")
        if isinstance(variables, Iterator):  # It can be gone through only once.
            variables = list(variables)
            args, kwargs = args[:1], {**kwargs, "trainable_variables": variables}
        make = partial(self._update, optimizer, argument(args, kwargs, 0, "grads"), variables, None)
        return self._around_update(make, partial(original, optimizer, *args, **kwargs))

    def _stateless_apply(self, original: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if here.updating:
            return original(optimizer, *args, **kwargs)
        state, gradients = (
            argument(args, kwargs, 0, "optimizer_variables"),
            argument(args, kwargs, 1, "grads"),
        )
        make = partial(self._update, optimizer, gradients, None, state)
        return self._around_update(make, partial(original, optimizer, *args, **kwargs))

    def _around_update(self, make: Callable[[bool], list[Note]], update: Callable[[], Any]) -> Any:
        traced = safely(self._tracer)
        hearer = hearing.listener() if traced is None else None
        made: list[Note] = []
        if traced is not None:
            traced += safely(make, True) or ()
        elif hearer is not None:
            made = safely(make, True) or []
            safely(hearer.expect, made)
        here.updating, start = True, now()
        try:
            result = update()
        except BaseException as error:
            if hearer is not None:
                safely(hearer.fail, error)
            raise
        finally:
            here.updating = False
        if hearer is not None:
            safely(hearer.stamp, OPTIMIZER, start, now())
            safely(hearer.take, made)
        return result

    def _update(self, optimizer: Any, gradients: Any, variables: Any, state: Any, wanted: bool) -> list[Note]:
        variables = private.variables_updated_by(optimizer) if variables is None else variables
        if not isinstance(gradients, Sequence) or len(gradients) != len(variables):
            return []  # Keras is about to say so.
        pairs = [pair for pair in zip(variables, gradients, strict=True) if pair[1] is not None]
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        Board.optimizers.add(optimizer)
        if inner is not optimizer:
            Board.optimizers.discard(inner)
            self._wrapped.add(inner)
        micro_batches = getattr(inner, "gradient_accumulation_steps", None) or 1
        mapping = None if state is None else list(zip(optimizer.variables, state, strict=False))
        with nullcontext() if mapping is None else keras.StatelessScope(mapping):
            scaled = inner is not optimizer or getattr(optimizer, "loss_scale_factor", None) is not None
            seen = private.batches_seen(inner) if micro_batches > 1 else None
            scalars = [
                _rate(inner),
                optimizer.scale_loss(1.0) if scaled else None,
                None if seen is None else keras.ops.equal(keras.ops.mod(seen + 1, micro_batches), 0),
            ]
        about = Update(
            weakref.ref(optimizer), tuple(weakref.ref(private.whole(v)) for v, _ in pairs), micro_batches
        )
        note = Note(Kind.UPDATE, about, scalars, [_gradient(gradient) for _, gradient in pairs])
        # A loss scaler expects gradients that are not finite, and keeps them from the weights.
        return (
            [note] if inner is not optimizer else [*probes.of_gradients(about.variables, note.tensors), note]
        )

    def _mean_updated(self, original: Original, metric: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(metric, *args, **kwargs)
        if metric.name == "loss" and self._capture.fitting:
            value, weight = argument(args, kwargs, 0, "values"), argument(args, kwargs, 1, "sample_weight")
            self._offer(lambda wanted: _tracked(value, weight))
        return result

    def _metric_updated(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if here.listener is None and not here.tapes:
            self._offer(lambda wanted: [Note(Kind.METRIC)])
        return result

    def _loss_called(self, original: Original, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(loss, *args, **kwargs)
        if not private.is_compiled_loss(loss) and keras.ops.is_tensor(result):
            self._offer(lambda wanted: [Note(Kind.CRITERION, None, [_mean(result)])])
        return result

    def _layer_called(self, original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_dynamo():
            return original(layer, *args, **kwargs)
        depth = here.layers
        here.layers = depth + 1
        start = now() if not depth and here.listener is None and getattr(layer, "built", False) else 0
        hidden = safely(self._hide_from_torch, args) if self._backend == "torch" else None
        try:
            result = original(layer, *args, **kwargs)
        finally:
            here.layers = depth
            if hidden is not None:
                active.step.reset(hidden)
        is_model = isinstance(layer, keras.Model)
        if is_model and len(Board.model_names) < MAX_MODEL_NAMES:
            Board.model_names.add(layer.name)
        inputs = args or kwargs.get("inputs")
        if probes.is_training():
            self._offer(partial(self._probe, layer, inputs, result, is_model and not depth))
        if (is_model and not depth) or self._capture.anything_chosen:
            self._offer(partial(self._call, layer, inputs, result, is_model and not depth))
        if start and is_model and not here.tapes and kwargs.get("training") is not True:
            safely(self._inferred, start, inputs, result)
        return result

    def _inferred(self, start: int, inputs: Any, outputs: Any) -> None:
        if self._tracer() is None and not self._is_symbolic(outputs) and (hearer := hearing.listener()):
            hearer.inferred(start, now(), _length(inputs))

    def _is_symbolic(self, values: Any) -> bool:
        return self._only_shapes() or isinstance(arrays.first_array(values), keras.KerasTensor)

    def _hide_from_torch(self, args: Any) -> Any:
        """A layer is a torch module there. Building a model calls it with no values, which is no step."""
        if not self._is_symbolic(args):
            return None
        cover = MarkedStep(self._capture.run, None)
        cover.exclusive = True
        return active.step.set(cover)

    def _call(self, layer: Any, inputs: Any, outputs: Any, outermost: bool, wanted: bool) -> Iterator[Note]:
        if isinstance(arrays.first_array(outputs), keras.KerasTensor):
            return
        for side, values in (("inputs", inputs), ("outputs", outputs)):
            yield from self.named(wanted, side, values, None if outermost else layer.name)
        if outermost:
            yield Note(Kind.MODEL, weakref.ref(layer), [_length(inputs)])

    def _probe(self, layer: Any, inputs: Any, outputs: Any, outermost: bool, wanted: bool) -> Iterator[Note]:
        if isinstance(arrays.first_array(outputs), keras.KerasTensor):
            return
        if outermost:
            self._activations.model_returned()
            if here.listener is None and not here.called_a_model:  # Keras's own loop shows the whole batch.
                yield from probes.of_values(None, inputs)
            here.called_a_model = True
            return
        if self._finds_origin:
            yield from probes.of_values(layer.name, outputs)
        if wanted:
            yield from self._activations.layer_returned(layer, outputs)

    def _scored(self, original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._offer(lambda wanted: self.named(wanted, "outputs", argument(args, kwargs, 2, "y_pred")))
        return original(model, *args, **kwargs)

    def named(self, wanted: bool, side: str, values: Any, layer: str | None = None) -> Iterator[Note]:
        """Only what some collection takes: compiled code gives these out on every step."""
        if wanted and self._capture.wants_activations:
            self._capture.prepare()
            name, home = (side, side) if layer is None else (f"{layer}/{side}", Keys.LAYERS)
            for each, tensor in arrays.leaves(name, values):
                if self._capture.run.recorder.catalog.route(each, home):
                    yield Note(Kind.TENSOR, (each, home), (), [tensor])


def _gradient(gradient: Any) -> Any:
    if type(gradient).__name__ == "IndexedSlices":
        return Rows(gradient.values, gradient.indices)
    return _as_it_is_now(gradient)


def _as_it_is_now(value: Any) -> Any:
    """A variable may have changed by the time that its note is read."""
    value = value.value if isinstance(value, keras.Variable) else value
    return value.read_value() if hasattr(value, "read_value") else value


def _length(inputs: Any) -> Any:
    first = arrays.first_array(inputs)
    if first is None or getattr(first.shape, "rank", 1) is None or not len(first.shape):
        return None
    return first.shape[0] if first.shape[0] is not None else keras.ops.shape(first)[0]


def _is_scalar(value: Any) -> bool:
    shape = getattr(value, "shape", ())
    return getattr(shape, "rank", 0) is not None and not len(shape)


def _mean(value: Any) -> Any:
    return value if _is_scalar(value) else keras.ops.mean(value)


def _tracked(value: Any, weight: Any) -> list[Note]:
    return [
        Note(Kind.TRACKED, None, [_mean(value), weight if weight is not None and _is_scalar(weight) else 1.0])
    ]


def _rate(optimizer: Any) -> Any:
    """A plain function is not called: it may count its calls."""
    source = private.rate_of(optimizer)
    if isinstance(source, keras.Variable | keras.optimizers.schedules.LearningRateSchedule):
        return _as_it_is_now(optimizer.learning_rate)
    return None
