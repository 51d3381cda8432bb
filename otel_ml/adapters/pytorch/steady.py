"""The fast path for a loop that repeats itself on the CPU: a batch, one model, a loss, a backward, an update.

While no step is due, each call is only checked against that round and noted. The notes reach the loop
later, as the same calls that the other handlers make. Whatever does not fit goes to those handlers, and
the first thing that they do is to ask for the loop, which ends this.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.batches import count_parts, count_tokens, glimpse, size_of_batch, size_of_input
from otel_ml.adapters.pytorch.context import Context, Root
from otel_ml.adapters.pytorch.evidence.origin import is_bad_loss
from otel_ml.adapters.pytorch.wrapping import End
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Pass
from otel_ml.telemetry.stamps import BACKWARD, DATA, FORWARD, OPTIMIZER, now
from otel_ml.telemetry.step import LEARNING_RATE, LOSS, TRAIN

Score = Callable[[Pass, str, object], None]

_MOST_CALLS = 4096
_LONGEST_REST = 256  # Steps before the next try, in a loop that never fits.


class Steadying:
    """Decides after each update whether the next rounds can take the fast path."""

    def __init__(self, context: Context, score: Score) -> None:
        self._context, self._score = context, score
        self._last: Steady | None = None
        self._rest = self._resting = 0

    def consider(self, loop: Loop, step: Pass, optimizer: object) -> None:
        context, last, self._last = self._context, self._last, None
        if last is not None:
            self._resting = self._rest = 0 if last.rounds else min(2 * self._rest + 1, _LONGEST_REST)
        if self._resting:
            self._resting -= 1
        elif (
            not context.devices.any
            and not context.run.profiling.asked_for
            and loop is context.run.loops.thread.loop
            and loop.quiet_rounds(step) > 0
            and isinstance(step.models[0], Root)
        ):
            self._last = context.nesting.steady = Steady(context, loop, step, optimizer, self._score)


class Steady:
    """Each of the first six methods returns None if its call does not fit."""

    def __init__(self, context: Context, loop: Loop, step: Pass, optimizer: Any, score: Score) -> None:
        root: Any = step.models[0]
        self._context, self._nesting, self._loop, self._score = context, context.nesting, loop, score
        self._root, self._source, self._work = root, step.source, step
        self._optimizer, self._updater = weakref.ref(optimizer), step.updaters[0]
        self._lane, self._limit = loop.recorder.lane(TRAIN), loop.quiet_rounds(step)
        self._next = self._first = FORWARD if step.source is None else DATA
        self._start = 0
        self._size: int | None = None
        self._losses: list[tuple[str, object]] = []  # Until the backward pass shows that they are training's.
        self._loss_name = ""
        self._gradients = 0
        self.rounds = 0
        self._deferral = context.run.loops.defer(loop, self._ended)
        self._note = self._deferral.calls.append

    def fetch(self, iterator: object) -> End | None:
        source = self._source
        if self._next != DATA or source is None or source.iterator() is not iterator or not self._may_go_on():
            return None
        self._nesting.busy = self._nesting.mute = True
        self._next, self._start = FORWARD, now()
        self._note((self._loop.wait_begins, DATA, self._start, source))
        return self._fetched

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        module, root = args[0], self._root
        if (
            self._next == BACKWARD
            and (other := self._context.roots.get(module)) is not None
            and other.is_loss
        ):
            self._nesting.mute, self._loss_name, self._start = True, other.name, now()
            return self._scored
        if not (
            self._next == FORWARD and module is root.module() and module.training and torch.is_grad_enabled()
        ):
            return None
        if private.not_for_real() or not self._may_go_on():
            return None
        inputs, size = args[1:], None
        if self._source is None or self._size != self._source.batch_size:
            size = size_of_input(module, inputs, kwargs)
        tokens = count_tokens(inputs, kwargs) if root.embeds else 0
        self._nesting.batch = glimpse(inputs, kwargs)
        self._nesting.mute, self._next, self._start = True, BACKWARD, now()
        self._note((self._tell_forward, self._start, len(inputs) + len(kwargs), size, tokens))
        return self._returned

    def backward(self, args: tuple[Any, ...]) -> End | None:
        """As `Tensor.backward` calls it."""
        if (
            self._next != BACKWARD
            or len(args) < 2
            or args[1] is not None
            or type(loss := args[0]) is not torch.Tensor
        ):
            return None
        if loss.ndim or not loss.is_cpu or type(value := loss.item()) is not float:
            return None
        if not math.isfinite(value) and self._is_sound:
            return None  # Its origin is to be looked for.
        self._nesting.busy = self._nesting.mute = True
        self._losses.clear()
        version = self._version()
        self._next, self._start = OPTIMIZER, now()
        self._note((self._tell_backward, self._start, value, version))
        return self._propagated

    def clip(self, gradients: int) -> End | None:
        self._gradients = gradients
        return self._clipped if self._next == OPTIMIZER else None

    def update(self, optimizer: Any) -> End | None:
        groups = optimizer.param_groups
        if self._next != OPTIMIZER or optimizer is not self._optimizer():
            return None
        if type(rate := groups[0].get("lr")) is not float:
            return None
        self._nesting.updating, self._next = True, 0
        self._note((self._tell_update, now(), rate))
        return self._updated

    def ignores_clearing(self) -> bool:
        return self._next != OPTIMIZER

    @property
    def _is_sound(self) -> bool:
        return not self._context.origins.has_examined(self._root)

    def _may_go_on(self) -> bool:
        """The budget resets `quiet_until` when it changes the schedule."""
        return self.rounds < self._limit and self._lane.quiet_until > 0 and not private.profiler_is_running()

    def _version(self) -> int:
        probe = self._root.probes[-1]() if self._root.probes else None
        return 0 if probe is None else private.version(probe)

    # The ends of the calls

    def _fetched(self, batch: Any, error: BaseException | None) -> None:
        at, source = now(), self._source
        assert source is not None
        if isinstance(error, StopIteration):
            self._leave(None)
            self._loop.exhausted(self._start, at, source)
            return
        self._size = size_of_batch(batch, source.batch_size)
        self._close((self._tell_batch, self._start, at, self._size, count_parts(batch)), error)

    def _returned(self, output: object, error: BaseException | None) -> None:
        self._close((self._tell_phase, FORWARD, self._start, now()), error)

    def _scored(self, output: Any, error: BaseException | None) -> None:
        if self._source is None:
            self._losses.append((self._loss_name, output))
        self._close((self._tell_loss, self._start, now()), error)
        if is_bad_loss(output) and self._is_sound:
            self._leave(None)
            self._context.origins.in_loss_module(self._loop, self._work, self._loss_name, output)

    def _propagated(self, result: object, error: BaseException | None) -> None:
        self._close((self._tell_phase, BACKWARD, self._start, now()), error)

    def _clipped(self, norm: object, error: BaseException | None) -> None:
        if type(norm) is torch.Tensor:
            self._close((self._tell_norm, self._gradients, value := norm.item()), None)
            if math.isfinite(value):
                self._context.origins.gradients_are_finite((self._root,))
            elif self._is_sound:
                self._leave(None)
                self._context.origins.in_gradients(self._work)

    def _updated(self, result: object, error: BaseException | None) -> None:
        if error is not None:
            self._leave(error)  # The pass must know before it becomes a step.
        self.rounds += self._deferral.on
        self._next = self._first
        self._close((self._loop.update_ends, now(), self._updater), None)
        if len(self._deferral.calls) > _MOST_CALLS:
            self._deferral.catch_up()

    def _close(self, call: tuple[Any, ...], error: BaseException | None) -> None:
        """The program may have done something in the middle of its call that has ended this."""
        self._note(call)
        if error is not None or not self._deferral.on:
            self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        self._deferral.end()
        self._score_losses()
        if isinstance(error, Exception):
            (self._loop.latest or self._work).error = type(error).__name__

    def _ended(self) -> None:
        if self._nesting.steady is self:
            self._nesting.steady = None
        self._score_losses()

    def _score_losses(self) -> None:
        while self._losses:
            self._score(self._work, *self._losses.pop(0))

    # What the loop is told later

    def _tell_batch(self, start: int, end: int, size: int | None, parts: int) -> None:
        self._work = self._loop.fetched(start, end, self._source, size=size)
        self._work.parts = parts

    def _tell_forward(self, at: int, arguments: int, size: int | None, tokens: int) -> None:
        self._work = work = self._loop.forward(at, self._root, graph=True, training=True, site=None)
        work.labelled, work.tokens = work.parts > (arguments or 1), tokens
        work.given(size)

    def _tell_phase(self, code: int, start: int, end: int) -> None:
        self._loop.stamp(self._work, code, start, end)

    def _tell_loss(self, start: int, end: int) -> None:
        self._loop.stamp(self._work, FORWARD, start, end)
        self._work.scored = True

    def _tell_backward(self, at: int, loss: float, version: int) -> None:
        self._work = work = self._loop.backward(at)
        work.add(LOSS, loss)
        work.moved, work.gradients_read = lambda: self._version() != version, True

    def _tell_norm(self, gradients: int, norm: float) -> None:
        self._work.set_norm(gradients, norm)

    def _tell_update(self, at: int, rate: float) -> None:
        self._loop.update_begins(at).observe(LEARNING_RATE, rate)
