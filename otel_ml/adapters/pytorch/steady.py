"""The fast path for a loop that repeats itself on the CPU: a batch, one model, a loss, a backward, an update.

While no step is due, each call is only checked against that round, and noted on a tape that `rounds.py`
reads later. Whatever does not fit goes to the other handlers, and the first thing that they do is to ask for
the loop, which ends this.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from math import isfinite
from threading import get_ident
from typing import Any

from torch import Tensor, is_grad_enabled

from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.batches import count_parts, count_tokens, glimpse, size_of_batch, size_of_input
from otel_ml.adapters.pytorch.context import Context, Root
from otel_ml.adapters.pytorch.evidence.origin import is_bad_loss
from otel_ml.adapters.pytorch.losses import Criterion, LossFunction
from otel_ml.adapters.pytorch.private import dispatch_modes, jit_tracing
from otel_ml.adapters.pytorch.wrapping import UNFIT, Arguments, End, Keywords, unseen
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Pass
from otel_ml.recording.rounds import CRITERION, MODEL, NORM, Rounds
from otel_ml.telemetry.stamps import BACKWARD, DATA, FORWARD, OPTIMIZER, now
from otel_ml.telemetry.step import TRAIN

Call = Callable[..., Any]
Score = Callable[[Pass, Criterion, object], None]

# What is expected, beside phases: during a call whose modules are of no interest, and during an update.
_NOTHING, _A_RETURN = 0, -1
_UNCOUNTED = None, 0
_MOST_ROUNDS = 4096  # On one tape.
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
            and isinstance(root := step.models[0], Root)
            and root.probes
        ):
            self._last = Steady(context, loop, step, optimizer, self._score)
            context.lead.steady = context.nesting.steady = self._last


class Steady:
    """Each of the first five methods makes the program's call, or returns `UNFIT` and does nothing.

    They run with cold caches, where each further function or attribute of a tensor costs a microsecond or
    more. Dynamo would compile any Python that they call, so that goes through `unseen`. No call comes between
    a flag and the `try` that resets it, and so no signal's handler.
    """

    def __init__(self, context: Context, loop: Loop, step: Pass, optimizer: Any, score: Score) -> None:
        root: Any = step.models[0]
        self.thread, self.trail, self.rounds = get_ident(), context.nesting.trail, 0
        self.expects = self._first = FORWARD if step.source is None else DATA
        self._context, self._loop, self._score = context, loop, score
        self._nesting = vars(context.nesting)  # This thread's, without the cost of finding it.
        self._root, self._model, self._probe = root, root.module, root.probes[-1]
        self._source: Any = step.source
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._lane, self._limit = loop.recorder.lane(TRAIN), min(loop.quiet_rounds(step), _MOST_ROUNDS)
        self._is_counted = False  # The loader has said all that the model's input could.
        self._shape: object = None  # Of the model's last input, if that was one tensor,
        self._counts: tuple[int | None, int] = None, 0  # and its samples and tokens.
        self._criterion: Any = None
        # Until the backward pass, to be looked at if that does not come:
        self._inputs: tuple[Arguments, Keywords] | None = None
        self._losses: list[tuple[Criterion, Any]] = []
        self._gradients = 0
        self._tape = Rounds(loop, step, root.version)
        self._deferral = context.run.loops.defer(loop, self._tape.read, self._ended)
        self._note = self._deferral.tape.extend

    def fetch(self, original: Call, args: Arguments, kwargs: Keywords) -> Any:
        source, nesting = self._source, self._nesting
        if self.expects != DATA or source.iterator() is not args[0] or self.rounds >= self._limit:
            return UNFIT
        if not self._lane.quiet_until:  # The schedule has changed.
            return UNFIT
        self._note((DATA, start := now(), 0, 0))
        nesting["busy"] = nesting["mute"] = True
        self.expects = _NOTHING
        try:
            batch = original(*args, **kwargs)
        except BaseException as error:
            unseen(self._not_fetched, start, error)
            raise
        finally:
            nesting["busy"] = nesting["mute"] = False
            self.expects = FORWARD
        end, size = now(), source.batch_size
        first = batch[0] if type(batch) is list and batch else None
        if type(first) is Tensor and not first.is_nested and first.shape[:1] == (size,) and self._deferral.on:
            self._is_counted = not self._root.embeds
            self._note((~DATA, end, size, len(batch)))
        else:
            unseen(self._fetched, end, batch)
        return batch

    def call(self, module: Any, original: Call, args: Arguments, kwargs: Keywords) -> Any:
        if self.expects == FORWARD and module is self._model() and module.training and is_grad_enabled():
            if self.rounds >= self._limit or not self._lane.quiet_until or jit_tracing():
                return UNFIT
            if dispatch_modes() and unseen(private.not_for_real):
                return UNFIT
            self.trail.clear()
            code, self._inputs, only = (
                MODEL,
                (args, kwargs),
                args[0] if len(args) == 1 and not kwargs else None,
            )
            if not (
                self._is_counted
                or (type(only) is Tensor and not only.is_nested and only.shape == self._shape)
            ):
                unseen(self._count, args, kwargs)
        elif self.expects == BACKWARD:
            if self._criterion is None or self._criterion.module() is not module:
                self._criterion = unseen(self._as_criterion, module)
            if self._criterion is None:
                return UNFIT
            code = CRITERION
        else:
            return UNFIT
        self._note((code, now(), *(_UNCOUNTED if self._is_counted else self._counts)))
        self._nesting["mute"], self.expects, failure = True, _NOTHING, None
        try:
            result = original(*args, **kwargs)
            if code == CRITERION:
                self._losses.append((self._criterion, result))
            return result
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            self._nesting["mute"], self.expects = False, BACKWARD
            self._note((~code, now(), len(args) + len(kwargs), 0))
            # The program may have done something in the middle of its call that has ended this.
            if failure is not None or not self._deferral.on:
                unseen(self.leave, failure)

    def backward(self, original: Call, args: Arguments, kwargs: Keywords) -> Any:
        """As `Tensor.backward` calls it."""
        if self.expects != BACKWARD or len(args) < 2 or args[1] is not None:
            return UNFIT
        try:
            loss: object = args[0].tolist() if type(args[0]) is Tensor and args[0].is_cpu else None
            version = self._probe()._version
        except (RuntimeError, AttributeError):  # It has no values, as under `vmap`.
            return UNFIT
        if type(loss) is not float or not (isfinite(loss) or unseen(self._is_spoilt)):
            return UNFIT  # The origin of a first NaN is to be looked for.
        self._losses.clear()
        self._note((BACKWARD, now(), loss, version))
        nesting, self._inputs, self.expects, failure = self._nesting, None, _NOTHING, None
        nesting["busy"] = nesting["mute"] = True
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            nesting["busy"] = nesting["mute"] = False
            self.expects = OPTIMIZER
            self._note((~BACKWARD, now(), 0, 0))
            if failure is not None or not self._deferral.on:
                unseen(self.leave, failure)

    def update(self, original: Call, args: Arguments, kwargs: Keywords) -> Any:
        if self.expects != OPTIMIZER or self._optimizer() is not args[0]:
            return UNFIT
        groups = args[0].param_groups
        if not groups or type(rate := groups[0].get("lr")) is not float:
            return UNFIT
        self._note((OPTIMIZER, now(), rate, 0))
        self._nesting["updating"], self.expects = True, _A_RETURN
        try:
            result = original(*args, **kwargs)
            self.rounds += self._deferral.on
            return result
        except BaseException as error:
            unseen(self.leave, type(error))  # The pass must know before it becomes a step.
            raise
        finally:
            self._nesting["updating"], self.expects = False, self._first
            self._note((~OPTIMIZER, now(), 0, 0))
            if not self._deferral.on:
                unseen(self.leave, None)

    def clear(self, original: Call, args: Arguments, kwargs: Keywords) -> Any:
        return UNFIT if self.expects == OPTIMIZER else original(*args, **kwargs)

    # What Dynamo does not see

    def clip(self, gradients: int) -> End | None:
        self._gradients = gradients
        return self._clipped if self.expects == OPTIMIZER else None

    def _clipped(self, norm: object, error: BaseException | None) -> None:
        if type(norm) is Tensor:
            self._note((NORM, 0, value := norm.item(), self._gradients))
            if not self._deferral.on:
                self.leave(None)
            if isfinite(value):
                self._context.origins.gradients_are_finite((self._root,))
            elif not self._is_spoilt():
                self.leave(None)
                self._context.origins.in_gradients(self._tape.work)

    def _fetched(self, at: int, batch: object) -> None:
        self._is_counted = False
        self._note((~DATA, at, size_of_batch(batch, self._source.batch_size), count_parts(batch)))
        if not self._deferral.on:
            self.leave(None)

    def _not_fetched(self, start: int, error: BaseException) -> None:
        end = now()
        if isinstance(error, StopIteration):
            self.leave(None)
            self._loop.exhausted(start, end, self._source)
        else:
            self._note((~DATA, end, None, 0))
            self.leave(type(error))

    def _count(self, args: Arguments, kwargs: Keywords) -> None:
        tokens = count_tokens(args, kwargs) if self._root.embeds else 0
        self._counts = size_of_input(self._root.batch_axis, args, kwargs), tokens
        is_one = len(args) == 1 and not kwargs and type(args[0]) is Tensor and not args[0].is_nested
        self._shape = args[0].shape if is_one else None

    def _as_criterion(self, module: object) -> Criterion | None:
        if isinstance(module, LossFunction):
            return module
        root = self._context.roots.get(module)
        return root if root is not None and root.is_loss else None

    def _is_spoilt(self) -> bool:
        return self._context.origins.has_examined(self._root)

    def leave(self, failure: type[BaseException] | None) -> None:
        self._deferral.end()
        self._look_at_leftovers()
        if failure is not None:
            work = self._loop.latest or self._tape.work
            work.left = True
            if issubclass(failure, Exception):
                work.error = failure.__name__

    def _ended(self) -> None:
        if self._nesting.get("steady") is self:
            self._nesting["steady"] = None
        if self._context.lead.steady is self:
            self._context.lead.steady = None
        self._look_at_leftovers()

    def _look_at_leftovers(self) -> None:
        inputs, losses, work = self._inputs, self._losses[:], self._tape.work
        self._inputs, self._losses[:] = None, ()
        if inputs is not None:
            self._nesting["batch"] = glimpse(*inputs)
            if self.thread == get_ident():
                work.graph_ends = private.next_node_number() or None
        for criterion, loss in losses:
            if is_bad_loss(loss):
                self._context.origins.in_loss_module(self._loop, work, criterion.name, loss)
            if self._source is None:  # Otherwise its loader is known to be training's.
                self._score(work, criterion, loss)


for _method in (Steady.fetch, Steady.call, Steady.backward, Steady.update, Steady.clear):
    private.hide_from_dynamo(_method, callees_too=False)
