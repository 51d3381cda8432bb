"""Backward passes, with the loss scaling before them and the clipping after."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from otel_ml._faults import warn_once
from otel_ml.adapters import evidence
from otel_ml.adapters.pytorch import devices, graphs, private
from otel_ml.adapters.pytorch.context import Context, Root
from otel_ml.adapters.pytorch.losses import Losses
from otel_ml.adapters.pytorch.models import Named
from otel_ml.adapters.pytorch.reach import Reach
from otel_ml.adapters.pytorch.wrapping import End
from otel_ml.adapters.wrapping import argument
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Pass
from otel_ml.recording.verdicts import may_only_look
from otel_ml.telemetry.stamps import BACKWARD, now
from otel_ml.telemetry.step import GRADIENT_PREFIX, LOSS, Step

_NODES_SEARCHED = 16  # From a loss, for the scaler's factor.
_COMPILED_STEP = "inside a compiled function, forward time shows as other, with no batch size or activations"


class Backward:
    def __init__(self, context: Context, losses: Losses) -> None:
        self._context, self._losses = context, losses
        self._scaling = self._dropping = False
        self._reach = Reach()

    @property
    def is_wary(self) -> bool:
        """The program has scaled a loss or thrown gradients away, or each step is to be checked."""
        return self._scaling or self._dropping or self._context.origins.asked_for

    def backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        losses, weights = argument(args, kwargs, 0, "tensors"), argument(args, kwargs, 1, "grad_tensors")
        if (begun := self._begin(losses, weights, is_whole=True)) is None:
            return None
        loop, work, start = begun

        def end(result: Any, error: BaseException | None) -> None:
            self._context.stamp(loop, work, BACKWARD, start, error)
            # Now, because clipping by hand and updates by hand cannot be seen coming. Only the last of
            # several micro-batches is worth it; if there are fewer than last time, `catch_up` reads them.
            habits = self._context.habits
            if error is None and (len(loop.pending) >= habits.micro_batches or not habits.driven(work)):
                self.catch_up(loop)
            if error is None and self._context.origins.asked_for:
                self._context.origins.in_gradients(work)
            elif error is None and self._context.devices.any:
                self._context.origins.watch_from_afar(work)

        return end

    def grad(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`autograd.grad` is a backward pass when it gives the weights' gradients, not a term of a loss."""
        context = self._context
        inputs = argument(args, kwargs, 1, "inputs")
        if context.nesting.mute or context.nesting.inside or (loop := context.loop()) is None:
            return None
        if loop.work is not None:
            loop.work.tag = loop.work.graph_ends = None  # It is used, even if no backward pass reaches it.
        inputs = [inputs] if isinstance(inputs, torch.Tensor) else inputs
        if not isinstance(inputs, list | tuple) or argument(args, kwargs, 4, "create_graph"):
            return None
        modelled = loop.work is not None and bool(loop.work.models)
        if modelled and not any(isinstance(each, torch.nn.Parameter) for each in inputs):
            loop.attacked()
            return None
        losses, weights = argument(args, kwargs, 0, "outputs"), argument(args, kwargs, 2, "grad_outputs")
        if (begun := self._begin(losses, weights, is_whole=False)) is None:
            return None
        loop, work, start = begun

        def end(gradients: Any, error: BaseException | None) -> None:
            context.stamp(loop, work, BACKWARD, start, error)
            work.gradients_read = True
            if error is None and (look := loop.look(work)):
                names = {id(each): GRADIENT_PREFIX + name for name, each in context.parameters(work.models)}
                pairs = zip(map(id, inputs), gradients, strict=True)
                named = (
                    (names[key], each, Keys.GRADIENTS)
                    for key, each in pairs
                    if key in names and each is not None
                )
                context.capture.given_gradients(work, look, named, work.scale)

        return end

    def scale(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        scaler, losses = args[0], argument(args, kwargs, 1, "outputs")
        if not scaler.is_enabled():
            return None
        if self._context.nesting.steady is not None:
            self._context.loop()  # Ends the fast path, which knows nothing of scales.

        def end(scaled: Any, error: BaseException | None) -> None:
            if (scale := private.loss_scale(scaler)) is not None:
                for before, after in zip(_listed(losses), _listed(scaled), strict=False):
                    self._scaling |= graphs.note(after, graphs.SCALED, (before.detach(), scale))

        return end

    def unscale(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if args[0].is_enabled() and (loop := self._context.loop()) is not None and loop.pending:
            self.catch_up(loop)
            loop.pending[-1].scale = None
        return None

    def clip(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`_get_total_norm(gradients, norm_type)`."""
        gradients = argument(args, kwargs, 0, "tensors")
        key = id(gradients[0]) if isinstance(gradients, list) and gradients else 0
        return self._clip(key, argument(args, kwargs, 1, "norm_type", 2.0))

    def clip_publicly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`clip_grad_norm_(parameters, max_norm, norm_type)`."""
        return self._clip(0, argument(args, kwargs, 2, "norm_type", 2.0))

    def _clip(self, key: int, norm_type: Any) -> End | None:
        steady = self._context.nesting.steady
        if steady is not None and norm_type == 2 and (fast := steady.clip(key)) is not None:
            return fast
        loop = self._context.loop()
        if loop is None or (work := loop.pending[-1] if loop.pending else loop.latest) is None:
            return None
        self.catch_up(loop)

        def end(norm: Any, error: BaseException | None) -> None:
            if error is None and float(norm_type) == 2 and type(norm) is torch.Tensor:
                norm = norm if work.scale is None else norm / work.scale
                self._context.devices.read_scalar(work, norm, lambda step, value: step.set_norm(key, value))
            if type(norm) is torch.Tensor and devices.on_host(norm):
                if math.isfinite(norm.item()):
                    self._context.origins.gradients_are_finite(work.models)
                else:
                    self._context.origins.in_gradients(work)  # Clipping is about to spread it to them all.

        return end

    def zero_grad(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """Of an optimizer or a module. Gradients that are cleared before any update were no part of one."""
        loop = self._context.loop()
        if loop is None or not loop.pending or loop.updating:
            return None
        owner = args[0]
        if isinstance(owner, torch.nn.Module):
            cleared = set(map(id, owner.parameters()))
        else:
            cleared = {id(each) for group in getattr(owner, "param_groups", ()) for each in group["params"]}
        probes = [probe() for each in loop.pending for probe in _probes(each)]
        if probes and cleared.issuperset(map(id, probes)):
            self._dropping |= loop.gradients_cleared()
        return None

    def catch_up(self, loop: Loop) -> None:
        """Read the gradients of the latest backward pass, if they are due and were not read yet."""
        if not loop.pending or (work := loop.pending[-1]).gradients_read:
            return
        work.gradients_read = True
        earlier = loop.pending[:-1] if loop.updating else ()
        if any(each.gradients_read and each.end > loop.update_starts for each in earlier):
            return  # A closure is run again at other weights than the ones that were recorded.
        if look := loop.look(work):
            context = self._context
            parameters = context.parameters(
                {model: None for each in loop.pending for model in each.taught or each.models}
            )
            if not work.models:
                if private.in_compiled_code():
                    warn_once("compiled step", _COMPILED_STEP)
                parameters = self._unseen_parameters()
                context.capture.weights(work, look, parameters, skip=settled_earlier(loop, work))
            context.capture.gradients(work, look, parameters, work.scale, skip=settled_earlier(loop, work))
            summaries = (each.summary for each in work.readings.values())
            if any(each is not None and (each.nan_count or each.inf_count) for each in summaries):
                context.origins.in_gradients(work)

    def _unseen_parameters(self) -> Named:
        """No module was seen to run, so take those of the optimizers that are new or in use."""
        context = self._context
        recent = context.habits.last_updater
        in_use = {recent, *recent.follows} if recent is not None else set()
        optimizers = [
            o for o, updater in context.updaters.items() if updater in in_use or not updater.updates
        ]
        named = [each for optimizer in optimizers for each in context.models.optimized_by(optimizer)]
        return list(dict([*named, *context.models.parameters(context.models.watched())]).items())

    def _begin(self, losses: Any, weights: Any, *, is_whole: bool) -> tuple[Loop, Pass, int] | None:
        """Not `is_whole` where it may be an inner loop's, while other losses wait for the outer one."""
        context = self._context
        context.nesting.busy = context.nesting.mute = True
        losses, weights = _listed(losses), weights if isinstance(weights, (list, tuple)) else [weights]
        if (losses and not context.devices.use(losses[0])) or private.not_for_real():
            return None
        if (loop := context.loop()) is None:
            return None
        if loop.is_attack:
            loop.attacked()
            return None
        if is_whole and (doubtful := loop.doubtful()):
            self._reach.mark_unused(doubtful, loop.work, losses)
        context.origins.settle_unused(loop.work)
        work = loop.backward(now())
        for index, loss in enumerate(losses):
            self._add_loss(work, loss, weights[index] if index < len(weights) else None)
        self._losses.back_propagated(losses)
        self._examine(loop, work, losses)
        if context.habits.may_update or (is_whole and may_only_look(work, context.habits)):
            work.moved = self._watch_for_movement(work)
        return loop, work, context.start(work)

    def _examine(self, loop: Loop, work: Pass, losses: list[torch.Tensor]) -> None:
        """While the graph is alive. A loss on the host has been read by now."""
        context = self._context
        if not math.isfinite(work.sums.get(LOSS, 0)) or (
            context.origins.asked_for and work.late and not all(map(_is_finite, losses))
        ):
            context.origins.in_loss(loop, work, losses)
        elif len(loop.pending) == 1 and (look := loop.look(work)) and evidence.is_due(look):
            # Models that the last update has just trained begin a new step, whichever optimizer may follow.
            anew = loop.done is not None and set(work.taught) <= set(loop.done.taught)
            if not anew or context.run.current() or evidence.is_due(loop.look(work, after_done=True)):
                context.units.note(work, losses)

    def _add_loss(self, work: Pass, loss: torch.Tensor, weight: Any) -> None:
        if self._scaling and (found := graphs.nearest([loss], graphs.SCALED, _NODES_SEARCHED)[0]):
            depth, (unscaled, work.scale) = found[0]
            work.scaled = True
            loss = loss.detach() / work.scale if depth else unscaled
        if not loss.dtype.is_floating_point or (
            loss.ndim and loss.numel() != 1 and (weight is None or loss.ndim > 1)
        ):
            return  # An activation whose gradient came from elsewhere.
        if weight is not None:
            loss = (private.local(loss.detach()) * private.local(weight.detach())).sum()
        self._context.devices.read_scalar(work, loss, _add_to_loss)

    def _watch_for_movement(self, work: Pass) -> Callable[[], bool]:
        """Returns a test of whether the weights have changed since now, as in an update by hand."""
        probes = _probes(work)
        if not work.models:
            groups = (
                group for optimizer, _ in self._context.updaters.items() for group in optimizer.param_groups
            )
            probes = [weakref.ref(each) for group in groups for each in group["params"][:1]]
        closely = self._dropping or not self._context.habits.driven(work)
        probes = probes if closely else probes[-1:]
        before = _marks_of_change(probes, closely)
        return lambda: _marks_of_change(probes, closely) != before


def settled_earlier(loop: Loop, work: Pass) -> set[str]:
    """What is final in the step before, if `work` can be due only as part of that step."""
    if loop.done is None or loop.look(work, after_done=True):
        return set()
    return {name for name, reading in loop.done.readings.items() if reading.settled}


def _probes(work: Pass) -> list[weakref.ref[Any]]:
    return [probe for root in work.taught or work.models if isinstance(root, Root) for probe in root.probes]


def _add_to_loss(step: Step, value: float) -> None:
    step.add(LOSS, value)


def _is_finite(loss: torch.Tensor) -> bool:
    """It waits for the loss's device."""
    return bool(private.local(loss.detach()).isfinite().all())


def _listed(value: Any) -> list[torch.Tensor]:
    if type(value) is torch.Tensor:
        return [value]
    values = value if isinstance(value, (list, tuple)) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def _marks_of_change(probes: list[weakref.ref[Any]], closely: bool) -> list[object]:
    """A change through `.data` leaves no trace but the values, which only the host can look at for free."""
    marks: list[object] = []
    for probe in probes:
        if (parameter := probe()) is not None:
            marks.append(private.version(parameter))
            plain = type(parameter) in (torch.Tensor, torch.nn.Parameter)
            if closely and plain and devices.on_host(parameter) and parameter.layout is torch.strided:
                marks.append(repr(parameter.detach().sum().item()))
    return marks
