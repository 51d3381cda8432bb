"""The loss of a pass with no backward pass: from loss modules, loss functions, or a model that returns it.

Loss modules stand over the other two, which `recording/settling.py` adds up only where there are none.
"""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any

import torch

from otel_ml.adapters.pytorch import graphs, private
from otel_ml.adapters.pytorch.batches import first_tensor
from otel_ml.adapters.pytorch.capture import by_key
from otel_ml.adapters.pytorch.context import Context, Root
from otel_ml.recording.passes import UNNAMED, Metric, Pass

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.wrapping import Arguments


class LossFunction:
    """The operator behind a loss of `torch.nn.functional`. On the fast path it stands in for a `Root`."""

    def __init__(self, name: str, reduction_at: int | None) -> None:
        self.name, self.reduction_at = name, reduction_at
        self.module = weakref.ref(self)
        self.trained_with: object = None  # Its reduction, when it was first called with gradients on.

    def terms(self, args: Arguments) -> int:
        """What its result is to be divided by, for a sum in evaluation to compare with training's mean."""
        reduction = args[at] if (at := self.reduction_at) and at < len(args) else None
        if type(reduction) is not int or reduction != private.SUM:
            return 1
        scores, targets = args[:2]
        if self.name == "kl_div":  # "batchmean" is a sum to the operator.
            return int(scores.size(0)) if scores.ndim else 1
        if self.trained_with != private.MEAN:
            return 1
        if self.name == "cross_entropy_loss" and targets.is_floating_point():  # Probabilities of each class.
            return int(targets.numel() // targets.size(min(targets.ndim - 1, 1)))
        return int(targets.numel())


Criterion = Root | LossFunction


class Losses:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.functions: list[LossFunction] = []
        self._in_training: set[str] = set()  # The loss modules that training has called, by class.
        self._is_curious = False  # A module has returned a scalar in training, which may be the loss.

    def score(self, work: Pass, criterion: Criterion | str, output: object) -> None:
        """A loss module, or one of that name, or a function has returned `output`."""
        if (tensor := _readable(output)) is None:
            return
        name = criterion.name if isinstance(criterion, Root) else criterion
        work.scored = True
        if work.learns and graphs.note(tensor, graphs.SCORED, tag := work.tag or object()):
            work.tag = tag
        self._read(work, self._tensor_name(work, name) if isinstance(name, str) else UNNAMED, tensor)

    def _tensor_name(self, work: Pass, kind: str) -> str:
        name = f"{kind}_output_0"
        if work.graph and not work.resting:
            self._in_training.add(kind)
        return name if kind in self._in_training else Metric(name)

    def is_metric(self, function: LossFunction) -> bool:
        """Training minimises something else."""
        return function.trained_with is None and any(each.trained_with is not None for each in self.functions)

    def term(self, function: LossFunction, args: Arguments, output: object) -> torch.Tensor | None:
        """What a function's result adds to an evaluation's loss. None if it is some other measure."""
        if (tensor := _readable(output)) is None or self.is_metric(function):
            return None
        if tensor.ndim and not self._context.habits.expects_training:
            return None  # A score for each sample, as in finding anomalies.
        return tensor if (terms := function.terms(args)) <= 1 else tensor.detach() / terms

    def returned(self, work: Pass, root: Root, output: object, terms: list[torch.Tensor]) -> None:
        """From a module that is no loss, outside training. `terms` are of the functions that it called."""
        scalars = _scalars(output)
        whole = scalars.get("loss", scalars.get(root.loss_key))
        if whole is not None:
            terms, work.has_whole_loss = [whole], True
        elif work.has_whole_loss or not self._context.habits.expects_training:
            return
        elif terms and len(scalars) == 1:
            terms = list(scalars.values())
        for each in terms:
            work.scored = True
            self._read(work, UNNAMED, each)

    def returned_in_training(self, root: Root, output: object) -> None:
        """The first time. The backward pass will show whether one of its scalars is the loss."""
        root.has_learnt = True
        notes: dict[Any, dict[int, tuple[Root, object]]] = {}
        for key, scalar in _scalars(output).items():
            note = notes.setdefault(scalar.grad_fn, {})  # All that a compiled model returns has one node.
            note[scalar.output_nr] = root, key
            self._is_curious |= graphs.note(scalar, graphs.RETURNED, note)

    def back_propagated(self, losses: list[torch.Tensor]) -> None:
        if self._is_curious:
            self._is_curious = False
            for node, output in graphs.stem(losses[0]) if len(losses) == 1 else ():
                if (found := node.metadata.get(graphs.RETURNED, {}).get(output)) is not None:
                    root, root.loss_key = found
                    return

    def _read(self, work: Pass, name: str, tensor: torch.Tensor) -> None:
        if tensor.numel() != 1:
            tensor = private.local(tensor.detach()).float().mean()
        self._context.devices.read_scalar(work, tensor, lambda step, value: step.add_criterion(name, value))
        if not work.graph and work.criteria and not math.isfinite(work.criteria[-1][1]):
            self._context.origins.in_evaluation(work)


def _readable(output: object) -> torch.Tensor | None:
    tensor = first_tensor(output)
    if tensor is None or not tensor.is_floating_point() or private.is_transformed(tensor):
        return None
    return tensor


def _scalars(output: object) -> dict[object, torch.Tensor]:
    if type(output) is torch.Tensor and output.ndim:
        return {}
    tensors = ((key, each) for key, each in by_key(output) if isinstance(each, torch.Tensor))
    return {key: each for key, each in tensors if not each.ndim and _readable(each) is not None}
