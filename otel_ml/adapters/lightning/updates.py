"""When a LightningModule's batches make a step, and what is read around its backward passes and updates."""

from __future__ import annotations

from typing import Any

import torch

from otel_ml.adapters.lightning import private
from otel_ml.adapters.pytorch.private import loss_scale, version
from otel_ml.adapters.trainers.tensors import Tensors
from otel_ml.recording.run import MarkedStep
from otel_ml.telemetry.stamps import OPTIMIZER, now


def first_step(trainer: Any) -> int:
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    return min(int(trainer.global_step), private.batches_that_stepped(trainer))


def is_last_step(trainer: Any) -> bool:
    """As far as can be told: early stopping may yet end the training."""
    last_epoch = trainer.max_epochs is not None and trainer.current_epoch + 1 == trainer.max_epochs
    return bool(
        trainer.should_stop
        or 0 <= trainer.max_steps <= trainer.global_step
        or (last_epoch and trainer.is_last_batch)
    )


class Update:
    """The work of one train step. Its methods after `is_over` are Lightning's hooks."""

    def __init__(self, trainer: Any, step: MarkedStep, tensors: Tensors) -> None:
        self._step, self._tensors = step, tensors
        self._manual = not trainer.lightning_module.automatic_optimization
        self._global_step = trainer.global_step
        self._probes = _probes(trainer) if self._manual else []
        self._versions = list(map(version, self._probes))
        self._optimizers: list[Any] = []
        self._closure_ends = 0

    def is_over(self, trainer: Any) -> bool:
        """Lightning's count misses updates by an optimizer that it has not wrapped, or by none."""
        if trainer.global_step != self._global_step:
            return True
        return self._manual and (not self._probes or list(map(version, self._probes)) != self._versions)

    def before_backward(self, trainer: Any, loss: torch.Tensor) -> None:
        if not self._tensors.watched:
            scale = _scale(trainer)
            self._step.scaled |= scale is not None
            self._tensors.add_loss(self._step, loss if scale is None else loss.detach() / scale)

    def after_backward(self, trainer: Any) -> None:
        if self._manual and not self._tensors.watched:  # Such a module clips before the next hook.
            self._tensors.gradients(self._step, trainer.lightning_module, _scale(trainer))

    def before_optimizer_step(self, trainer: Any, optimizer: Any) -> None:
        step, tensors = self._step, self._tensors
        self._closure_ends = self._closure_ends or now()
        if step.due and not tensors.watched:
            if not self._manual:
                scale = _scale(trainer) if private.unscales_by_itself(optimizer) else None
                tensors.gradients(step, trainer.lightning_module, scale)
            tensors.claim_gradients(step, optimizer)
        if not tensors.watched:
            tensors.update_begins(step, optimizer)
            self._optimizers.append(optimizer)

    def complete(self) -> None:
        for optimizer in self._optimizers:
            self._tensors.optimizer_state(self._step, optimizer)
        if self._step.loop is not None and not self._manual:
            self._step.loop.flush()
            _start_after_closure(self._step.stamps, self._closure_ends)


def _start_after_closure(stamps: list[int], closure_ends: int) -> None:
    """Lightning runs the batch inside `optimizer.step`, and it would all show as part of that phase."""
    for index in range(0, len(stamps) - 3, 2):
        if stamps[index] == OPTIMIZER and stamps[index + 1] < closure_ends < stamps[index + 3]:
            stamps[index + 1] = closure_ends


def _scale(trainer: Any) -> torch.Tensor | None:
    return loss_scale(getattr(trainer.precision_plugin, "scaler", None))


def _probes(trainer: Any) -> list[torch.Tensor]:
    groups = (group["params"] for optimizer in trainer.optimizers for group in optimizer.param_groups)
    trainable = (next((each for each in reversed(group) if each.requires_grad), None) for group in groups)
    return [each for each in trainable if each is not None]
