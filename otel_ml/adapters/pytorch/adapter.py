"""Where PyTorch is patched. Only classes and modules are, never a user's objects."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.pytorch import private, private_distributed, ranks
from otel_ml.adapters.pytorch.backward import Backward
from otel_ml.adapters.pytorch.context import Context
from otel_ml.adapters.pytorch.data import LoadsAndSaves
from otel_ml.adapters.pytorch.evidence.recompiles import Recompiles
from otel_ml.adapters.pytorch.forward import Forward
from otel_ml.adapters.pytorch.losses import Losses, LossFunction
from otel_ml.adapters.pytorch.marking import Marking
from otel_ml.adapters.pytorch.private import tracing
from otel_ml.adapters.pytorch.replays import replay
from otel_ml.adapters.pytorch.steady import Steady, Steadying
from otel_ml.adapters.pytorch.updates import Updates
from otel_ml.adapters.pytorch.waiting import Waiting
from otel_ml.adapters.pytorch.wrapping import Begin, Shortcut, unseen, wrap, wrap_loss, wrap_module_call
from otel_ml.recording import active
from otel_ml.recording.run import Run, Store
from otel_ml.telemetry.stamps import BACKWARD, CHECKPOINT, DATA, FORWARD, OPTIMIZER
from otel_ml.telemetry.step import Step


class PyTorchAdapter(BaseAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self.context = Context(run)
        self._losses = losses = Losses(self.context)
        self._forward, self._backward = Forward(self.context, losses), Backward(self.context, losses)
        steadying = Steadying(self.context, losses.score)
        self.updates = Updates(self.context, self._backward, steadying, self._wrap_step)
        self._marking = Marking(self.context)
        self._steps: set[object] = set()
        run.scalar_readers.append(self._read_scalar)
        run.recorder.accelerators.append(self.context.devices.accelerators)
        self.patches.replace(active, "compiling", tracing)

    def instrument(self) -> None:
        self._patch_modules()
        self._patch_losses()
        self._patch_data()
        self._patch_backward()
        self._patch_optimizers()
        self._wrap([torch.cuda.CUDAGraph], "replay", partial(replay, self.context))
        Waiting(self.context, self.patches).instrument()
        if (setter := private_distributed.group_setter()) is not None:
            self._wrap([setter[0]], setter[1], ranks.group_made)
        Recompiles(self.context, self.patches).instrument()
        self.patches.on_undo(self._settle)

    def watch(self, model: Any, name: str | None) -> bool:
        if not isinstance(model, torch.nn.Module):
            return False
        self.context.models.watch(model, name)
        if self.context.capture not in self.run.recorder.watchers:
            self.run.recorder.watchers.append(self.context.capture)
        return True

    def _settle(self) -> None:
        """A program may end at a bad loss, or at a bad gradient."""
        if (steady := self.context.lead.steady) is not None:
            steady.leave(None)
        self.context.origins.settle_unused()
        self.context.origins.in_last_update()

    def _patch_modules(self) -> None:
        # Not global forward hooks: they cost more, break export, and make `torch.compile` warn.
        original, models = torch.nn.Module.__call__, self.context.models
        reported = self._wrapper(original, self._forward.call, FORWARD)
        wrapper = wrap_module_call(original, reported, self.context.nesting)
        self.patches.replace(torch.nn.Module, "__call__", wrapper)
        private.keep_dynamo_shortcut(self.patches, original, wrapper)
        self._hook(module_hooks.register_module_module_registration_hook, _with_value(models.note_child))
        self._hook(
            module_hooks.register_module_parameter_registration_hook, _with_value(models.note_parameter)
        )

    def _patch_losses(self) -> None:
        for owner, name, reduction_at in private.loss_operators():
            original, function = getattr(owner, name), LossFunction(name, reduction_at)
            self._losses.functions.append(function)
            reported = self._wrapper(original, partial(self._forward.call_function, function), 0)
            wrapper = wrap_loss(original, reported, function, self.context.nesting)
            private.keep_scriptable(self.patches, wrapper, f"aten::{name}")
            private.stand_in_for_operator(wrapper, original, owner, name)
            self.patches.replace(owner, name, wrapper)

    def _patch_data(self) -> None:
        data = LoadsAndSaves(self.context)
        self._wrap([torch, torch.serialization], "save", data.save, CHECKPOINT)
        if (iterator := private.loader_iterator_class()) is None:
            private.missing("_BaseDataLoaderIter", "the data phase is not measured")
        else:
            self._wrap([torch.utils.data.DataLoader], "__iter__", data.iterate)
            self._wrap([iterator], "__next__", data.fetch, DATA, Steady.fetch)

    def _patch_backward(self) -> None:
        backward = self._backward
        self._wrap([torch.autograd], "backward", backward.backward, BACKWARD, Steady.backward)
        self._wrap([torch.autograd], "grad", backward.grad, BACKWARD)
        for name in ("backward", "grad"):
            private.keep_scriptable(self.patches, getattr(torch.autograd, name), f"aten::{name}")
        for owner in (Optimizer, torch.nn.Module):
            self._wrap([owner], "zero_grad", backward.zero_grad, 0, Steady.clear)
        self._wrap([torch.amp.GradScaler], "scale", backward.scale)
        self._wrap([torch.amp.GradScaler], "unscale_", backward.unscale)
        if (found := private.norm_function()) is not None:
            self._wrap([found[0]], found[1], backward.clip)
            if hasattr(torch.nn.utils, "get_total_norm"):  # Its public name, by which Accelerate clips.
                self.patches.replace(torch.nn.utils, "get_total_norm", getattr(*found))
        else:
            self._wrap([torch.nn.utils, torch.nn.utils.clip_grad], "clip_grad_norm_", backward.clip_publicly)

    def _patch_optimizers(self) -> None:
        # Each class's `step` is wrapped, because hooks go silent in a compiled step and miss its errors.
        updates = self.updates
        self._wrap([Optimizer], "__init__", updates.made)
        self._wrap([Optimizer], "__setstate__", updates.made)
        self._wrap([torch.amp.GradScaler], "step", updates.scaler_step, OPTIMIZER)
        if built := [each for each in _subclasses(Optimizer) if private.was_built(each)]:
            self.context.habits.unseen_updaters = True
            for each in built:
                self._wrap_step(each)
            self._hook(register_optimizer_step_pre_hook, _with_caller(updates.before_hook))
            self._hook(register_optimizer_step_post_hook, _with_caller(updates.after_hook))

    def _wrap_step(self, optimizer_class: Any) -> None:
        if optimizer_class.step not in self._steps:
            self._wrap([optimizer_class], "step", self.updates.step, OPTIMIZER, Steady.update)
            self._steps.add(optimizer_class.step)

    def _wrap(
        self, owners: list[Any], name: str, begin: Begin, phase: int = 0, shortcut: Shortcut | None = None
    ) -> None:
        """One wrapper in all the places that export the function, so that it still pickles by name."""
        wrapper = self._wrapper(getattr(owners[0], name), begin, phase, shortcut)
        for owner in owners:
            self.patches.replace(owner, name, wrapper)

    def _wrapper(self, original: Any, begin: Begin, phase: int, shortcut: Shortcut | None = None) -> Any:
        return wrap(original, begin, self.context.nesting, self.patches, self._marking, phase, shortcut)

    def _hook(self, register: Callable[[Any], Any], hook: Callable[..., None]) -> None:
        private.hide_from_dynamo(hook, callees_too=False)
        self.patches.on_undo(register(hook).remove)

    def _read_scalar(self, step: Step, value: Any, store: Store) -> bool:
        if not isinstance(value, torch.Tensor) or value.numel() != 1 or value.is_complex():
            return False
        self.context.devices.read_scalar(step, value, store)
        return True


def _with_value(action: Callable[[Any, Any], None]) -> Callable[..., None]:
    def hook(module: torch.nn.Module, name: str, value: object) -> None:
        if not tracing():
            unseen(action, module, value)

    return hook


def _with_caller(action: Callable[[Any, Any], None]) -> Callable[..., None]:
    def hook(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not tracing():
            unseen(action, optimizer, sys._getframe(1))

    return hook


def _subclasses(base: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)
