"""Optimizers: each update ends a step."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from otel_ml.adapters.optimizers import OptimizerSettings
from otel_ml.adapters.pytorch.backward import Backward, settled_earlier
from otel_ml.adapters.pytorch.context import Context
from otel_ml.adapters.pytorch.models import Named
from otel_ml.adapters.pytorch.steady import Steadying
from otel_ml.adapters.pytorch.wrapping import End
from otel_ml.adapters.wrapping import argument
from otel_ml.recording.passes import Pass, Updater
from otel_ml.telemetry.stamps import now
from otel_ml.telemetry.step import GRADIENT_PREFIX, LEARNING_RATE, Step

_SWITCHES = {"foreach", "fused", "capturable", "differentiable", "params", "param_names", "initial_lr"}


class Updates:
    def __init__(
        self, context: Context, backward: Backward, steadying: Steadying, wrap_step: Callable[[type], None]
    ) -> None:
        self._context, self._backward, self._wrap_step = context, backward, wrap_step
        self._steadying = steadying
        self._settings = OptimizerSettings(context.run.recorder)
        self._hooked: dict[int, End] = {}

    def made(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`Optimizer.__init__`, and `__setstate__` for a copy."""
        context, optimizer = self._context, args[0]

        def end(result: Any, error: BaseException | None) -> None:
            if error is None and context.updaters.get(optimizer) is None:
                self._wrap_step(type(optimizer))
                if (loop := context.run.loops.thread.loop) is not None:
                    loop.optimizer_made()
                context.updaters.set(optimizer, context.habits.add_updater(seen_born=True))

        return end

    def step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        context = self._context
        if not context.nesting.updating:
            return self._update(args[0])
        # It is called by a scaler, or by another optimizer that wraps or extends it.
        if context.nesting.steady is None and (loop := context.loop()) is not None and loop.pending:
            work = loop.pending[-1]
            work.skipped = False
            if isinstance(found_inf := vars(args[0]).get("found_inf"), torch.Tensor):
                context.devices.read_scalar(work, found_inf, _set_skipped)  # A fused one skips by itself.
        return None

    def scaler_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """An update that the scaler leaves out is a step too."""
        if self._context.nesting.updating or not args[0].is_enabled():
            return None
        optimizer = argument(args, kwargs, 1, "optimizer")
        end = self._update(optimizer) if hasattr(optimizer, "param_groups") else None
        if end is not None and (loop := self._context.loop()) is not None and loop.pending:
            loop.pending[-1].skipped = True  # Until the optimizer is seen to run.
        return end

    def before_hook(self, optimizer: torch.optim.Optimizer, caller: FrameType) -> None:
        """For an optimizer older than our patches, whose scheduler holds on to its unwrapped `step`."""
        nesting = self._context.nesting
        if nesting.updating:
            self.step((optimizer,), {})
        elif not nesting.busy and _is_outermost(caller):
            if (end := self._update(optimizer)) is not None:
                self._hooked[id(caller)] = end
            nesting.updating = False  # No hook is called after an error, so nothing may be left to undo.

    def after_hook(self, optimizer: torch.optim.Optimizer, caller: FrameType) -> None:
        if (end := self._hooked.pop(id(caller), None)) is not None:
            end(None, None)

    def _update(self, optimizer: Any) -> End | None:
        context = self._context
        context.nesting.updating = True
        if (loop := context.loop()) is None:
            return None
        updater = self.updater_of(optimizer)
        if loop.pending and not loop.pending[-1].gradients_read:
            self._backward.catch_up(loop)
        work = loop.update_begins(now())
        parameters = None
        if look := loop.look(work):
            parameters = context.models.optimized_by(optimizer)
            # What no backward pass led us to: tensors outside any model, and gradients that were set by hand.
            seen = {name for each in loop.pending for name in each.readings} | set(work.readings)
            seen.update(
                settled_earlier(loop, work) if work.trains or loop.done is None else loop.done.readings
            )
            context.capture.weights(work, look, parameters, skip=seen)
            context.capture.gradients(work, look, parameters, work.scale, skip=seen)
        note_movement = context.movements.update_begins(look, parameters) if parameters else None
        self.read_learning_rate(work, optimizer)
        loop.update_starts = context.start(work)

        def end(result: Any, error: BaseException | None) -> None:
            last = loop.latest or work
            at = context.start(last)
            if isinstance(error, Exception):
                last.error = type(error).__name__
            step = loop.update_ends(at, updater)
            if note_movement is not None and error is None:
                note_movement(step)
            if parameters is not None:
                self._claim_gradients(step, parameters)
                if context.run.recorder.catalog.wants_optimizer:
                    context.capture.optimizer_state(step, look, optimizer, parameters)
            elif error is None and not self._backward.is_wary:
                self._steadying.consider(loop, step, optimizer)

        return end

    def _claim_gradients(self, step: Pass, own: Named) -> None:
        """In a GAN, a backward pass also reaches the other optimizer's model, or finds old gradients."""
        others = [
            each.parameters for each in self._context.habits.updaters.copy() if each not in step.updaters
        ]
        for name, parameter in self._context.parameters(step.models) if others else ():
            reading = step.readings.get(GRADIENT_PREFIX + name)
            if reading is not None and not reading.settled:
                reading.unclaimed = any(id(parameter) in each for each in others)
        for name, _ in own:
            if (reading := step.readings.get(GRADIENT_PREFIX + name)) is not None:
                reading.settled, reading.unclaimed = True, False

    def updater_of(self, optimizer: Any) -> Updater:
        context = self._context
        updater = context.updaters.get(optimizer)
        if updater is None:
            updater = context.updaters.set(optimizer, context.habits.add_updater(seen_born=False))
        if not updater.updates:
            updater.parameters = frozenset(
                id(each) for group in optimizer.param_groups for each in group["params"]
            )
            self._describe(optimizer)
        return updater

    def _describe(self, optimizer: Any) -> None:
        for group in optimizer.param_groups[:1]:
            settings = {**group, "lr": group.get("initial_lr", group.get("lr"))}
            plain = {key: each for key, each in settings.items() if key not in _SWITCHES and _is_plain(each)}
            self._settings.add(type(optimizer).__name__, plain)

    def read_learning_rate(self, work: Pass, optimizer: Any) -> None:
        rate: Any = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        if type(rate) is float:
            work.observe(LEARNING_RATE, rate)
        elif isinstance(rate, torch.Tensor):
            self._context.devices.read_scalar(
                work, rate, lambda step, value: step.observe(LEARNING_RATE, value)
            )
        elif hasattr(rate, "__float__"):
            work.observe(LEARNING_RATE, float(rate))


def _set_skipped(step: Step, found_inf: float) -> None:
    step.skipped |= found_inf > 0


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int) or (isinstance(value, float) and abs(value) < float("inf"))


def _is_outermost(caller: FrameType) -> bool:
    """An optimizer that calls `super().step()` runs the hooks twice, one inside the other."""
    frame = caller.f_back
    while frame is not None and frame.f_code is not caller.f_code:
        frame = frame.f_back
    return frame is None
