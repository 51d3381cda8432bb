"""Read weights, gradients, activations and optimizer state on steps that are due."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.batches import MAX_CHILDREN, children, leaves
from otel_ml.adapters.pytorch.models import Models, Named
from otel_ml.adapters.pytorch.ranks import Ranks
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.recorder import Found, Recorder
from otel_ml.telemetry.step import GRADIENT_PREFIX, OPTIMIZER_PREFIX, Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look

_UNSCALED_AT_ONCE = 2**24  # Elements. Unscaling makes copies, and this bounds their memory.


class Capture:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._ranks = Ranks(recorder, models.replicas)

    def weights(self, step: Step, look: Look, parameters: Named, skip: Container[str] = ()) -> None:
        named = ((n, each, _home(n)) for n, each in parameters if n not in step.readings and n not in skip)
        self._recorder.read(step, self._recorder.wanted(named, look), settled=True)
        self._ranks.weights_read(step, look, parameters)

    def gradients(
        self, step: Step, look: Look, parameters: Named, scale: Any, skip: Container[str] = ()
    ) -> None:
        named = (
            (GRADIENT_PREFIX + name, each.grad, Keys.GRADIENTS)
            for name, each in parameters
            if each.is_leaf and each.grad is not None and GRADIENT_PREFIX + name not in skip
        )
        self.given_gradients(step, look, named, scale)
        self._ranks.gradients_read(step, parameters)

    def given_gradients(
        self, step: Step, look: Look, named: Iterable[tuple[str, Any, str]], scale: Any
    ) -> None:
        wanted = self._recorder.wanted(named, look)
        for group in [wanted] if scale is None else _unscaled(wanted, scale):
            self._recorder.read(step, group, settled=False)

    def activations(
        self, step: Step, look: Look, prefix: str, home: str, values: Iterable[tuple[Any, Any]]
    ) -> None:
        """`values` are by position or keyword. The first call of a module in a step is the one recorded."""
        found = (leaf for key, value in values for leaf in leaves(f"{prefix}_{key}", value))
        named = ((name, leaf, home) for name, leaf in found if name not in step.readings)
        if wanted := self._recorder.wanted(named, look)[:MAX_CHILDREN]:
            self._recorder.read(step, wanted, settled=True)

    def optimizer_state(
        self, step: Step, look: Look, optimizer: torch.optim.Optimizer, parameters: Named
    ) -> None:
        named = (
            (f"{OPTIMIZER_PREFIX}{name}/{key}", value, Keys.OPTIMIZER_VARIABLES)
            for name, parameter in parameters
            for key, value in optimizer.state.get(parameter, {}).items()
            if isinstance(value, torch.Tensor)
        )
        self._recorder.read(step, self._recorder.wanted(named, look), settled=True)
        self._ranks.state_read(step, optimizer, parameters)

    # For steps that are marked by hand: a watched model is read even if it is never seen to run.

    def step_begins(self, step: Step) -> None:
        self.weights(step, [(step.mode, step.due)], self._models.parameters(self._models.watched()))

    def step_ends(self, step: Step) -> None:
        if step.mode == "train" and not step.scaled:
            parameters = self._models.parameters(self._models.watched())
            self.gradients(step, [(step.mode, step.due)], parameters, None, skip=step.readings)


def by_key(output: object) -> Iterable[tuple[Any, Any]]:
    """A module's output as numbered or named values."""
    return children(output) or [(0, output)]


def _home(name: str) -> str:
    return Keys.BIASES if "bias" in name.rpartition(".")[2].lower() else Keys.WEIGHTS


def _unscaled(wanted: list[Found], scale: torch.Tensor) -> Iterator[list[Found]]:
    """The same arithmetic as the scaler's own, on copies."""
    inverse = scale.reciprocal() if scale.device.type == "mps" else scale.double().reciprocal().float()
    group: list[Found] = []
    elements = 0
    for name, gradient, uses in wanted:
        own = private.local(gradient.detach())
        own = own.float() if own.element_size() < 4 else own
        group.append((name, own * inverse.to(own.device, non_blocking=True), uses))
        elements += own.numel()
        if elements >= _UNSCALED_AT_ONCE:
            yield group
            group, elements = [], 0
    yield group
