"""A trainer's way to the PyTorch adapter, and the readings that it takes where that one patches nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from otel_ml.adapters.base import at_work
from otel_ml.adapters.pytorch.context import Context
from otel_ml.adapters.registry import is_disabled
from otel_ml.recording.run import Run, Store
from otel_ml.recording.saving import MAX_NAME
from otel_ml.telemetry.step import (
    BATCH_SIZE,
    GRAD_NORM,
    GRADIENT_PREFIX,
    LEARNING_RATE,
    LOSS,
    TOKENS,
    Afterthought,
    Step,
)

# A trainer's own "loss" is an average, or one micro-batch's, and must not replace the step's.
_RENAMED = {name: f"logged_{name}" for name in (LOSS, BATCH_SIZE, TOKENS, GRAD_NORM, LEARNING_RATE)}


class Tensors:
    def __init__(self, run: Run) -> None:
        adapter: Any = at_work["torch"]
        options = run.recorder.options
        # Then PyTorch's adapter reports phases, the loss and tensors inside our steps.
        self.watched: bool = options.instrument and not is_disabled("torch", options.settings)
        self._run, self._updates = run, adapter.updates
        self._context: Context = adapter.context

    def introduce(self, model: torch.nn.Module) -> None:
        """Name tensors after this model, even if only its parts are ever called."""
        models = self._context.models
        if not self._context.habits.trained:
            models.forget_parts(model)
        models.label(models.whole(model))

    def scalar(self, step: Step, value: object, store: Store) -> None:
        """Without waiting for a device. What is not one real number is left out."""
        if isinstance(value, torch.Tensor):
            if value.numel() == 1 and not value.is_complex():
                self._context.devices.read_scalar(step, value, store)
        elif hasattr(value, "__float__") and getattr(value, "shape", ()) == ():
            store(step, float(value))

    def save(self, step: Step, name: str, value: object) -> None:
        self.scalar(step, value, lambda step, number: step.save(name, number))

    def log(self, values: Mapping[str, Any], step: Step) -> None:
        for name, value in values.items():
            if isinstance(name, str) and 0 < len(name) <= MAX_NAME:
                self.save(step, _RENAMED.get(name, name), value)
        if isinstance(step, Afterthought):
            self._run.recorder.file_afterthought(step)

    def add_loss(self, step: Step, loss: object) -> None:
        self.scalar(step, loss, lambda step, value: step.add(LOSS, value))

    def weights(self, step: Step, model: torch.nn.Module) -> None:
        if step.due:
            self._context.capture.weights(step, [(step.mode, step.due)], self._named(model))

    def gradients(self, step: Step, model: torch.nn.Module, scale: torch.Tensor | None) -> None:
        """`scale` is a factor that they hold, and that is taken out."""
        if step.due:
            self._context.capture.gradients(step, [(step.mode, step.due)], self._named(model), scale)

    def claim_gradients(self, step: Step, optimizer: Any) -> None:
        """This optimizer's are final. The rest are dropped, unless another claims them."""
        if not step.due:
            return
        own = {GRADIENT_PREFIX + name for name, _ in self._context.models.optimized_by(optimizer)}
        for name, reading in step.readings.items():
            if name.startswith(GRADIENT_PREFIX) and not (reading.settled or reading.by_hand):
                reading.settled, reading.unclaimed = name in own, name not in own

    def update_begins(self, step: Step, optimizer: Any) -> None:
        self._updates.updater_of(optimizer).updates += 1  # The first time, its settings are noted.
        self._updates.read_learning_rate(step, optimizer)

    def optimizer_state(self, step: Step, optimizer: Any) -> None:
        if step.due and self._run.recorder.catalog.wants_optimizer:
            named = self._context.models.optimized_by(optimizer)
            self._context.capture.optimizer_state(step, [(step.mode, step.due)], optimizer, named)

    def _named(self, model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
        return self._context.models.parameters([model])
