"""Calls of modules and loss functions: the forward phase, and activations."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from otel_ml._faults import warn_once
from otel_ml.adapters import evidence
from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.batches import (
    count_tokens,
    first_tensor,
    glimpse,
    shape_of_input,
    size_of_input,
)
from otel_ml.adapters.pytorch.capture import by_key
from otel_ml.adapters.pytorch.context import Context, Root
from otel_ml.adapters.pytorch.evidence.origin import is_bad_loss
from otel_ml.adapters.pytorch.evidence.units import ACTIVATIONS
from otel_ml.adapters.pytorch.losses import Criterion, Losses, LossFunction
from otel_ml.adapters.pytorch.models import is_loss, takes_time_first
from otel_ml.adapters.pytorch.wrapping import End
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Pass
from otel_ml.telemetry.stamps import FORWARD, now

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look


@dataclass
class Inside:
    """A running model whose modules are looked at: for a loss, or, with `names`, for activations."""

    work: Pass
    look: Look
    names: dict[int, str]
    terms: list[torch.Tensor] = field(default_factory=list)  # What loss functions have returned in it.
    first_call: tuple[Root, tuple[int, ...]] | None = None  # Its input's shape, until its axes are known.


class Forward:
    def __init__(self, context: Context, losses: Losses) -> None:
        self._context, self._losses = context, losses
        self._loss_classes: dict[type, bool] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        context, module = self._context, args[0]
        nesting = context.nesting
        if nesting.inside is not None:
            return self._call_inside(nesting.inside, module, args[1:], kwargs)
        nesting.mute = True
        if private.not_for_real() or (loop := context.loop()) is None:
            return None
        root = context.roots.get(module)
        if root is None:
            if private.is_replica(module):
                return None
            root = context.roots.set(module, Root(module, context))
        if root.is_model:
            return self._call_model(loop, root, module, args[1:], kwargs)
        work = loop.work
        if work is None or (work.exhausted and not root.is_loss):
            return None
        return self._call_other(loop, work, root, args[1:], kwargs)

    def call_function(
        self, function: LossFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> End | None:
        context, losses = self._context, self._losses
        inside, context.nesting.mute = context.nesting.inside, True
        if private.not_for_real() or (inside is not None and inside.work.learns):
            return None
        if inside is not None:

            def gather(output: Any, error: BaseException | None) -> None:
                if (term := losses.term(function, args, output)) is not None:
                    inside.terms.append(term)

            return gather
        if (loop := context.loop()) is None:
            return None
        work = loop.work
        if work is None or not work.models:
            evaluates = context.habits.blind and not (
                private.tracks_gradients() or losses.is_metric(function)
            )
            if not evaluates or (work := loop.scores_unseen(now())) is None:
                return None
        start = context.start(work)

        def end(output: Any, error: BaseException | None) -> None:
            context.stamp(loop, work, FORWARD, start, error)
            if work.learns:
                self._scored(loop, work, function, output)
            elif not work.has_whole_loss:
                losses.score(work, function, losses.term(function, args, output))

        return end

    def _call_model(
        self, loop: Loop, root: Root, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> End | None:
        context = self._context
        if root.probes and (probe := root.probes[0]()) is not None and not context.devices.use(probe):
            return None
        graph = private.tracks_gradients()
        training = getattr(module, "training", False)
        site = None if graph and training else _call_site()
        calls = loop.work.models if loop.work is not None else ()
        anew = bool(calls) and root not in calls and self._follows_acting(loop.work, root, args, kwargs)
        work = loop.forward(now(), root, graph=graph, training=training, site=site, anew=anew)
        look: Look = ()
        if work.models is not calls:  # Its first call in this pass.
            if len(work.models) == 1:
                if not (work.stamps or context.habits.expects_training):
                    work.start = now()  # A request is not charged for our filing of the one before.
                context.nesting.batch = glimpse(args, kwargs)
                work.labelled = work.parts > (len(args) + len(kwargs) or 1)
                if root.embeds:
                    work.tokens = count_tokens(args, kwargs)
                if graph and args and isinstance(args[0], torch.Tensor):
                    work.tracks_input = args[0].requires_grad
                if not work.size_is_sure:
                    work.given(size_of_input(root.batch_axis, args, kwargs))
            if look := loop.look(work):
                look = loop.look(work, first_of_step=True) if loop.ran_before(root) else look
        names = self._layer_names(module) if look else {}
        lazy = bool(look) and any(map(torch.nn.parameter.is_lazy, module.parameters()))
        if look:
            root.read_weights(work, look)
        inside = Inside(work, look, names) if look or not work.learns or root.may_be_time_first else None
        if inside is not None:
            context.nesting.inside, context.nesting.mute = inside, False
            if root.may_be_time_first:
                root.may_be_time_first, inside.first_call = False, (root, shape_of_input(args, kwargs))
        if names:
            context.capture.activations(
                work, look, f"{names[id(module)]}_input", Keys.INPUTS, _inputs(args, kwargs)
            )
        start = context.start(work)

        def end(output: Any, error: BaseException | None) -> None:
            context.stamp(loop, work, FORWARD, start, error)
            if work.learns and not work.attacked:
                work.graph_ends = private.next_node_number() or None
            if error is None and not (work.learns and root.has_learnt):
                self._returned(work, root, output, inside)
            if look and error is None:
                if lazy:
                    root.read_weights(work, look)  # Now they have values.
                if names:
                    context.capture.activations(
                        work, look, f"{names[id(module)]}_output", Keys.OUTPUTS, by_key(output)
                    )

        return end

    def _follows_acting(
        self, work: Pass | None, root: Root, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        """An agent has acted on one observation without `no_grad`, and another model now gets a batch."""
        if work is None or not work.learns or work.source is not None or work.samples > 1:
            return False
        first = first_tensor(args)
        if first is None or first.requires_grad or not self._context.habits.may_update:
            return False
        return (size_of_input(root.batch_axis, args, kwargs) or 0) > 2

    def _call_other(
        self, loop: Loop, work: Pass, root: Root, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> End:
        """A module with no weights of its own to learn. It adds to the pass under way, and starts none."""
        context, inside = self._context, None if root.is_loss else Inside(work, (), {})
        if inside is not None:
            context.nesting.inside, context.nesting.mute = inside, False
        elif context.run.recorder.catalog.wants_activations and (look := loop.look(work)):
            context.capture.activations(work, look, f"{root.name}_input", Keys.LAYERS, _inputs(args, kwargs))
        start = context.start(work)

        def end(output: Any, error: BaseException | None) -> None:
            context.stamp(loop, work, FORWARD, start, error)
            if root.is_loss:
                self._scored(loop, work, root, output)
            elif error is None and work.models:
                self._returned(work, root, output, inside)

        return end

    def _scored(self, loop: Loop, work: Pass, criterion: Criterion, output: Any) -> None:
        if work.learns and is_bad_loss(output):
            self._context.origins.in_loss_module(loop, work, criterion.name, output)
        # A train step's loss comes from its backward pass. Until one has been seen to follow a batch
        # from this source, though, it may be evaluation that forgot `no_grad` and `eval`.
        if work.learns and work.source is not None and work.source.trains and not loop.look(work):
            work.scored = True
        else:
            self._losses.score(work, criterion, output)

    def _returned(self, work: Pass, root: Root, output: object, inside: Inside | None) -> None:
        if not work.learns and inside is not None:
            self._losses.returned(work, root, output, inside.terms)
        elif not root.has_learnt:
            self._losses.returned_in_training(root, output)

    def _call_inside(
        self, inside: Inside, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> End | None:
        kind = type(module)
        if kind not in self._loss_classes:
            self._loss_classes[kind] = is_loss(module)
        if self._loss_classes[kind] and not any(each.requires_grad for each in module.parameters()):
            self._context.nesting.mute = True  # The losses that it is made of are not counted again.
            return lambda output, error: self._losses.score(inside.work, kind.__name__, output)
        context, work, look = self._context, inside.work, inside.look
        if inside.first_call is not None and takes_time_first(module):
            _find_batch_axis(inside, shape_of_input(args, kwargs))
        name = inside.names.get(id(module))
        activation = ACTIVATIONS.get(kind) if look and evidence.is_due(look) else None
        if name is None and activation is None:
            return None
        if name is not None:
            context.capture.activations(work, look, f"{name}_input", Keys.LAYERS, _inputs(args, kwargs))

        def end(output: Any, error: BaseException | None) -> None:
            if name is not None:
                context.capture.activations(work, look, f"{name}_output", Keys.LAYERS, by_key(output))
            if activation is not None:
                context.units.module_returned(activation, output)

        return end

    def _layer_names(self, module: torch.nn.Module) -> dict[int, str]:
        if not self._context.run.recorder.catalog.wants_activations:
            return {}
        if private.is_compiled(module):
            warn_once(
                "compiled model", "a compiled model's inputs and outputs are recorded, but not its layers'"
            )
        return self._context.models.layer_names(module)


def _find_batch_axis(inside: Inside, sequences: tuple[int, ...]) -> None:
    """A layer that takes time first was given `sequences`. The model may have swapped its axes on the way."""
    assert inside.first_call is not None
    (root, given), inside.first_call, work = inside.first_call, None, inside.work
    if len(sequences) == 3 and given[:2] == sequences[:2] and given[0] != given[1]:
        root.batch_axis = 1
        if work.models[0] is root and work.sizes == [(False, given[0])]:
            work.sizes = [(False, given[1])]


def _inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    return [*enumerate(args), *kwargs.items()]


def _call_site() -> Hashable:
    """The line of the program that called the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("otel_ml.", "torch.")):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)
