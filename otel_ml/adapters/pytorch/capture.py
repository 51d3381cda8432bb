"""Read weights, gradients, activations and optimizer state on steps that are due."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.batches import MAX_CHILDREN, children, leaves
from otel_ml.adapters.pytorch.devices import Devices
from otel_ml.adapters.pytorch.models import Models, Named
from otel_ml.adapters.pytorch.ranks import Ranks
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.recorder import Found, Recorder
from otel_ml.telemetry.step import GRADIENT_PREFIX, OPTIMIZER_PREFIX, Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look

_UNSCALED_AT_ONCE = 2**24  # Elements. Unscaling makes copies, and this bounds their memory.


class Capture:
    def __init__(self, recorder: Recorder, models: Models, devices: Devices) -> None:
        self._recorder, self._models, self._devices = recorder, models, devices
        self._ranks = Ranks(recorder, models.replicas)

    def weights(self, step: Step, look: Look, parameters: Named, skip: Container[str] = ()) -> None:
        named = ((n, each, _home(n)) for n, each in parameters if n not in step.readings and n not in skip)
        with self._charged(step):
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
        with self._charged(step):
            for group in [wanted] if scale is None else _unscaled(wanted, scale):
                self._recorder.read(step, group, settled=False)

    def activations(
        self, step: Step, look: Look, prefix: str, home: str, values: Iterable[tuple[Any, Any]]
    ) -> None:
        """`values` are by position or keyword. The first call of a module in a step is the one recorded."""
        found = (leaf for key, value in values for leaf in leaves(f"{prefix}_{key}", value))
        named = ((name, leaf, home) for name, leaf in found if name not in step.readings)
        if wanted := self._recorder.wanted(named, look)[:MAX_CHILDREN]:
            with self._charged(step):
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
        with self._charged(step):
            self._recorder.read(step, self._recorder.wanted(named, look), settled=True)
        self._ranks.state_read(step, optimizer, parameters)

    def _charged(self, step: Step) -> AbstractContextManager[None]:
        """The host only launches a summary. The budget must also hear how long the device is kept busy."""
        return self._devices.charged(step, self._recorder.pipeline.budget.summaries.charge)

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
    for group in _groups(wanted):
        names, gradients, uses = zip(*group, strict=True)
        device = gradients[0].device
        factor = inverse.to(device, non_blocking=device.type != "cpu")  # The host would read it too soon.
        copies = private.multiplied(
            [each.float() if each.element_size() < 4 else each for each in gradients], factor
        )
        found = list(zip(names, copies, uses, strict=True))
        yield found
        del copies, found[:]  # Before the next are made.


def _groups(wanted: list[Found]) -> Iterator[list[Found]]:
    """Of gradients' local parts, each on one device."""
    group: list[Found] = []
    elements = 0
    for name, gradient, uses in wanted:
        own = private.local(gradient.detach())
        if group and (elements + own.numel() > _UNSCALED_AT_ONCE or own.device != group[0][1].device):
            yield group
            group, elements = [], 0
        group.append((name, own, uses))
        elements += own.numel()
    if group:
        yield group
