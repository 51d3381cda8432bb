"""What can be fetched in one session's steps, and under which names.

Only what a step computes anyway is ever fetched, so no batch is consumed and no random number is drawn.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import tensorflow as tf

from otel_ml.adapters.estimator import graphs
from otel_ml.adapters.estimator.description import Description
from otel_ml.adapters.estimator.graphs import Gradient
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.telemetry.step import BATCH_SIZE, EVAL, LEARNING_RATE, LOSS, OPTIMIZER_PREFIX, PREDICT, TRAIN

_BY_REGEX = "\0graph"  # The home of tensors that only a regex can choose.
_SETTINGS = {"beta1", "beta2", "epsilon", "momentum", "rho", "l1", "l2", "l2_shrinkage", "lr_power"}
_GraphKeys = tf.compat.v1.GraphKeys

Named = list[tuple[str, Any, str]]


def mode_of(graph: Any, fetches: Any) -> str:
    """For a graph whose `model_fn` was not seen."""
    if graph.get_collection(_GraphKeys.EVAL_STEP):
        return EVAL
    return PREDICT if _trained_loss(graph, fetches) is None else TRAIN


def _trained_loss(graph: Any, fetches: Any) -> Any:
    """`train` runs the train op and the loss, which it has just added to the graph's losses."""
    losses = graph.get_collection(_GraphKeys.LOSSES)
    return losses[-1] if losses and isinstance(fetches, list) and fetches[-1] is losses[-1] else None


class Plan:
    def __init__(self, graph: Any, fetches: Any, mode: str, description: Description) -> None:
        self._graph, self._description = graph, description
        self._fetched = graphs.elements(graph, fetches)
        self._ops = graphs.always_run(graph, graphs.needed_by(self._fetched))
        self._trainable = graph.get_collection(_GraphKeys.TRAINABLE_VARIABLES)
        self._variables = graph.get_collection(_GraphKeys.GLOBAL_VARIABLES)
        self._prefix = f"{description.model}/" if description.model else ""
        self._updates = graphs.updates(self._ops)
        self._loss = _trained_loss(graph, fetches) if mode == TRAIN else None
        if self._loss is None:
            self._loss = self._computed(description.loss)
        losses = None if self._loss is None else [self._loss]
        if losses is None and mode == EVAL:
            losses = graphs.evaluated_losses(graph, self._ops) or None
        self.optimizer, self.settings = self._optimizer() if mode == TRAIN else (None, {})
        batch = self._batch(mode)
        self.batch_size: int | None = None if batch is None else batch.shape.as_list()[0]
        scalars = {
            LOSS: losses,
            LEARNING_RATE: self.settings.get("lr"),
            BATCH_SIZE: batch if self.batch_size is None else None,
        }
        self.always = {key: each for key, each in scalars.items() if each is not None}

    @cached_property
    def variables(self) -> Named:
        named = [
            (f"weights/{self._prefix}{each.name}", each, Keys.BIASES if _is_bias(each.name) else Keys.WEIGHTS)
            for each in self._trainable
        ]
        trainable = {each.name for each in self._trainable}
        slots = {each.name for update in self._updates.values() for each in update.inputs.values()}
        owners = [name.removesuffix(":0") + "/" for name in trainable]
        for each in self._variables:
            if each.name in trainable or not graphs.is_numeric(each):
                continue
            if each.name in slots or any(owner in each.name for owner in owners):
                named.append((OPTIMIZER_PREFIX + self._prefix + each.name, each, Keys.OPTIMIZER_VARIABLES))
            else:
                named.append((self._prefix + each.name, each, _BY_REGEX))
        return named

    @cached_property
    def gradients(self) -> Named:
        """Each is given as its `Gradient` and its variable's shape."""
        return [
            (
                f"gradients/{self._prefix}{each.name.removesuffix(':0')}Grad",
                (found, each.shape),
                Keys.GRADIENTS,
            )
            for each in self._trainable
            if (found := self._gradient(each.name)) is not None
        ]

    @cached_property
    def activations(self) -> Named:
        named = [
            (name, tensor, home)
            for home, names in (
                (Keys.INPUTS, self._description.inputs),
                (Keys.OUTPUTS, self._description.outputs),
            )
            for name, own in names.items()
            if (tensor := self._computed(own)) is not None and graphs.is_numeric(tensor)
        ]
        layers = self._layer_outputs()
        return named + [(each.name, each, Keys.LAYERS) for each in self._tensors if each.name in layers]

    @cached_property
    def internals(self) -> Named:
        """To fetch one can keep TensorFlow from fusing the ops around it, and so change their rounding."""
        known = {name for name, _, _ in self.activations}
        return [(each.name, each, _BY_REGEX) for each in self._tensors if each.name not in known]

    @cached_property
    def _tensors(self) -> list[Any]:
        return list(graphs.activations(self._ops))

    def _computed(self, name: str | None) -> Any:
        """The tensor of this name, if each step computes it."""
        if name is None:
            return None
        tensor = self._graph.get_tensor_by_name(name)
        return tensor if tensor.op in self._ops else None

    def _gradient(self, variable: str) -> Gradient | None:
        """As it was computed, before any clipping. Where several are combined, as it is applied."""
        found, of_loss = [], []
        for each in self._description.derivatives.get(variable, ()):
            if (values := self._computed(each.values)) is not None:
                target = self._graph.get_tensor_by_name(each.target)
                scale = graphs.scale_of(target, self._loss)
                found.append(Gradient(values, each.rows and self._graph.get_tensor_by_name(each.rows), scale))
                if target is self._loss or scale is not None:
                    of_loss.append(found[-1])
        if len(candidates := of_loss or found) == 1:
            return candidates[0]
        applied = self._updates[variable].gradient if variable in self._updates else None
        return applied if applied is not None and applied.values is not None else None

    def _optimizer(self) -> tuple[str | None, dict[str, Any]]:
        """Its name, and the tensors of its settings."""
        for variable in self._trainable:
            if (update := self._updates.get(variable.name)) is not None:
                settings = {key: each for key, each in update.inputs.items() if key in _SETTINGS}
                return update.optimizer, {
                    "lr": update.inputs.get("lr", update.inputs.get("alpha")),
                    **settings,
                }
        for variable in self._variables:  # Some of Keras's have no fused op.
            *scope, name = variable.name.split("/")
            if name == "learning_rate:0" and variable.shape.rank == 0:
                return scope[-1] if scope else None, {"lr": variable}
        return None, {}

    def _batch(self, mode: str) -> Any:
        """The smallest tensor that has a row for each sample."""
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            return None  # Each replica has only a part.
        groups = [
            [self._computed(name) for name in self._description.inputs.values()],
            [each for op in self._ops if op.type == "IteratorGetNext" for each in op.outputs],
        ]
        if mode == PREDICT:
            groups.insert(0, self._fetched)
        for group in groups:
            tensors = [each for each in group if isinstance(each, tf.Tensor) and each.shape.rank]
            if tensors := [each for each in tensors if each.dtype not in (tf.variant, tf.resource)]:
                return min(tensors, key=_sample_size)
        return None

    def _layer_outputs(self) -> set[str]:
        """What the forward pass takes out of a scope that has trainable variables."""
        scopes = {scope for each in self._trainable if (scope := _scope_of(each.name))}
        ends = self._fetched if self._loss is None else [self._loss]
        return {
            each.name
            for op in graphs.needed_by(ends)
            for each in op.inputs
            for scope in _enclosing(each.name)
            if scope in scopes and each.dtype.is_floating and not op.name.startswith(scope + "/")
        }


def _is_bias(name: str) -> bool:
    return "bias" in _unpartitioned(name).rpartition("/")[2].lower()


def _scope_of(name: str) -> str:
    return _unpartitioned(name).rpartition("/")[0]


def _unpartitioned(name: str) -> str:
    return name.partition("/part_")[0]


def _enclosing(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _sample_size(tensor: Any) -> float:
    return math.prod(math.inf if length is None else length for length in tensor.shape.as_list()[1:])
