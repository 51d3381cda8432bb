"""Trainers: each update ends a step."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

from otel_ml.adapters.mxnet import private
from otel_ml.adapters.mxnet.backward import Backward
from otel_ml.adapters.mxnet.context import Context
from otel_ml.adapters.mxnet.wrapping import End
from otel_ml.adapters.optimizers import OptimizerSettings
from otel_ml.telemetry.stamps import now
from otel_ml.telemetry.step import GRADIENT_PREFIX, LEARNING_RATE

_NO_SETTINGS = {"aggregate_num", "allow_np_array", "begin_num_update", "num_update", "rescale_grad"}


class _Update(threading.local):
    scheduled: float | None = None  # The learning rate that it was seen to use.


class Updates:
    def __init__(self, context: Context, backward: Backward, missing: Callable[[str, str], None]) -> None:
        self._context, self._backward, self._missing = context, backward, missing
        self._settings = OptimizerSettings(context.run.recorder)
        self._current = _Update()

    def made(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`Trainer.__init__`."""
        context = self._context

        def end(result: Any, error: BaseException | None) -> None:
            if error is None:
                if (loop := context.run.loops.thread.loop) is not None:
                    context.forget_warm_up(loop)
                    loop.optimizer_made()
                context.updater(args[0], seen_born=True)

        return end

    def reduce(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`Trainer.allreduce_grads`, after which each device has the sum over all of them."""
        if (loop := self._context.running_loop()) is not None:
            self._backward.catch_up(loop)

    def step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`Trainer.step` and `Trainer.update`."""
        context, trainer = self._context, args[0]
        if (loop := context.loop()) is None:
            return None
        updater = context.updater(trainer)
        if not updater.updates:
            self._describe(trainer)
        self._backward.catch_up(loop)
        work = loop.update_begins(now())
        parameters = context.trained_by(trainer) if (look := loop.look(work)) else []
        if look:
            # What no block led us to: parameters outside any model, and gradients that were set by hand.
            seen = {name for each in (*loop.pending, work) for name in each.readings}
            context.capture.weights(work, look, parameters, skip=seen)
            context.capture.gradients(work, look, parameters, work.scale, skip=seen)
        optimizer, self._current.scheduled = trainer.optimizer, None
        count = optimizer.num_update
        loop.update_starts = now()

        def end(result: Any, error: BaseException | None) -> None:
            rate = optimizer.lr if optimizer.lr_scheduler is None else self._current.scheduled
            if rate is not None:
                work.observe(LEARNING_RATE, float(rate))
            if isinstance(error, Exception):
                work.error = type(error).__name__
            work.skipped = work.scaled and error is None and optimizer.num_update == count
            step = loop.update_ends(now(), updater)
            for name, _ in parameters:  # In a GAN, the next backward pass reaches these too.
                if (reading := step.readings.get(GRADIENT_PREFIX + name)) is not None:
                    reading.settled = True
            if look and context.run.recorder.catalog.wants_optimizer:
                context.capture.optimizer_state(step, look, trainer, parameters)

        return end

    def note_rates(self, optimizer: Any, indices: Any, rates: list[float]) -> None:
        """A scheduler has state, and may be the user's own, so it is never asked a second time."""
        if optimizer.lr_scheduler is None or self._current.scheduled is not None or not rates:
            return
        if factor := getattr(optimizer.param_dict.get(indices[0]), "lr_mult", 1.0):
            self._current.scheduled = rates[0] / factor

    def _describe(self, trainer: Any) -> None:
        optimizer = trainer.optimizer
        if private.parameters_of(trainer) is None:
            self._missing(f"Trainer.{private.PARAMETERS}", "parameters outside any block are not recorded")
        if optimizer.lr_scheduler is not None and not hasattr(optimizer, private.LEARNING_RATES):
            self._missing(f"Optimizer.{private.LEARNING_RATES}", "a scheduled learning rate is not recorded")
        public = {name: value for name, value in vars(optimizer).items() if not name.startswith("_")}
        settings = {
            name: value for name, value in public.items() if name not in _NO_SETTINGS and _is_plain(value)
        }
        self._settings.add(type(optimizer).__name__, settings)


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
