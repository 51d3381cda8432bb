"""Backward passes, and the clipping after them."""

from __future__ import annotations

from typing import Any

from mxnet.ndarray import NDArray

from otel_ml.adapters.mxnet import private
from otel_ml.adapters.mxnet.batches import first_array
from otel_ml.adapters.mxnet.context import Context, Notes, Root
from otel_ml.adapters.mxnet.wrapping import End
from otel_ml.adapters.wrapping import argument
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Pass
from otel_ml.telemetry.stamps import BACKWARD, now
from otel_ml.telemetry.step import LOSS, Step


class Backward:
    def __init__(self, context: Context) -> None:
        self._context = context

    def method(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`NDArray.backward(out_grad)`."""
        return self._backward(args[0], argument(args, kwargs, 1, "out_grad"))

    def function(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`autograd.backward(heads, head_grads)`."""
        return self._backward(argument(args, kwargs, 0, "heads"), argument(args, kwargs, 1, "head_grads"))

    def clip(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`clip_global_norm`, which returns the norm that it found."""
        context = self._context
        if (loop := context.running_loop()) is None or not loop.pending:
            return None
        work, arrays = loop.pending[-1], argument(args, kwargs, 0, "arrays")
        key, scale = id(first_array(arrays)), work.scale or 1.0
        self.catch_up(loop)

        def store(step: Step, norm: Any) -> None:
            step.set_norm(key, float(norm.item()) / scale)

        def end(norm: Any, error: BaseException | None) -> None:
            if isinstance(norm, NDArray):
                context.engine.fetch_later(work, norm, store)
            elif error is None:
                store(work, norm)

        return end

    def catch_up(self, loop: Loop) -> None:
        """Read the gradients of the latest backward pass, if they are due and were not read yet."""
        if not loop.pending or (work := loop.pending[-1]).gradients_read:
            return
        work.gradients_read = True
        if look := loop.look(work):
            context = self._context
            parameters = context.parameters({model: None for each in loop.pending for model in each.models})
            if not parameters:  # No block was seen to run.
                parameters = [each for trainer in context.updaters for each in context.trained_by(trainer)]
                context.capture.weights(work, look, parameters)
            context.capture.gradients(work, look, parameters, work.scale)

    def _backward(self, heads: Any, weights: Any) -> End | None:
        context = self._context
        if (loop := context.loop()) is None:
            return None
        work = loop.backward(now())
        trainer = self._trainer_of(work)
        if trainer is None:
            work.moved = lambda: True  # Nothing else would update them, and looking would be a sync.
        elif len(loop.pending) > 1:
            Notes.of(work).losses = Notes.of(loop.pending[-2]).losses
        work.scale = private.loss_scale(trainer)
        work.scaled = work.scale is not None
        start = now()

        def end(result: Any, error: BaseException | None) -> None:
            context.stamp(loop, work, BACKWARD, start, error)
            if error is not None:
                return
            Notes.of(work).losses.next_micro_batch()
            listed = _listed(weights)
            for index, head in enumerate(_listed(heads)):
                self._add_loss(work, head, listed[index] if index < len(listed) else None)
            # Now, because clipping by hand and updates by hand cannot be seen coming. Only the last of
            # several micro-batches is worth it; if there are fewer than last time, the update reads them.
            if len(loop.pending) >= context.habits.micro_batches or not context.habits.driven(work):
                self.catch_up(loop)

        return end

    def _trainer_of(self, work: Pass) -> Any:
        if not work.models:
            return next(iter(self._context.updaters), None)
        return next(filter(None, (each.trainer() for each in work.models if isinstance(each, Root))), None)

    def _add_loss(self, work: Pass, head: Any, weight: Any) -> None:
        """Gluon's losses have a value for each sample, and the trainer divides by their number. So do we."""
        engine, means, scale = self._context.engine, Notes.of(work).losses, work.scale or 1.0
        if weight is not None and head.ndim > 1:
            return  # An activation whose gradient came from elsewhere.
        mean = means.add(LOSS, head) if head.size > 1 or means or work.samples == 1 else None
        factors: list[Any] = []
        if weight is not None:
            engine.fetch_later(work, weight, lambda step, values: factors.append(values))

        def add(step: Step, values: Any) -> None:
            values = values * factors[0] if factors else values
            step.add(LOSS, (float(values.sum()) if mean is None else mean.share(values)) / scale)

        engine.fetch_later(work, head, add)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
