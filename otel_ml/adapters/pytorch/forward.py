"""Calls of modules: the forward phase, what loss modules return, and activations."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from otel_ml._faults import warn_once
from otel_ml.adapters import evidence
from otel_ml.adapters.pytorch import graphs, private
from otel_ml.adapters.pytorch.batches import count_tokens, first_tensor, glimpse, size_of_input
from otel_ml.adapters.pytorch.capture import by_key
from otel_ml.adapters.pytorch.context import Context, Root
from otel_ml.adapters.pytorch.evidence.origin import is_bad_loss
from otel_ml.adapters.pytorch.evidence.units import ACTIVATIONS
from otel_ml.adapters.pytorch.models import is_loss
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


class Forward:
    def __init__(self, context: Context) -> None:
        self._context = context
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
        work = loop.forward(now(), root, graph=graph, training=training, site=site)
        look: Look = ()
        if work.models is not calls:  # Its first call in this pass.
            if len(work.models) == 1:
                context.nesting.batch = glimpse(args, kwargs)
                work.labelled = work.parts > (len(args) + len(kwargs) or 1)
                if root.embeds:
                    work.tokens = count_tokens(args, kwargs)
                if not work.size_is_sure:
                    work.given(size_of_input(module, args, kwargs))
            if look := loop.look(work):
                look = loop.look(work, first_of_step=True) if loop.ran_before(root) else look
        names = self._layer_names(module) if look else {}
        lazy = bool(look) and any(map(torch.nn.parameter.is_lazy, module.parameters()))
        if look:
            root.read_weights(work, look)
        if look or not work.learns:
            context.nesting.inside, context.nesting.mute = Inside(work, look, names), False
        if names:
            context.capture.activations(
                work, look, f"{names[id(module)]}_input", Keys.INPUTS, _inputs(args, kwargs)
            )
        start = context.start(work)

        def end(output: Any, error: BaseException | None) -> None:
            context.stamp(loop, work, FORWARD, start, error)
            if look and error is None:
                if lazy:
                    root.read_weights(work, look)  # Now they have values.
                if names:
                    context.capture.activations(
                        work, look, f"{names[id(module)]}_output", Keys.OUTPUTS, by_key(output)
                    )

        return end

    def _call_other(
        self, loop: Loop, work: Pass, root: Root, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> End:
        """A module with no weights of its own to learn. It adds to the pass under way, and starts none."""
        context = self._context
        if not root.is_loss:
            context.nesting.inside, context.nesting.mute = Inside(work, (), {}), False
        elif context.run.recorder.catalog.wants_activations and (look := loop.look(work)):
            context.capture.activations(work, look, f"{root.name}_input", Keys.LAYERS, _inputs(args, kwargs))
        start = context.start(work)

        def end(output: Any, error: BaseException | None) -> None:
            context.stamp(loop, work, FORWARD, start, error)
            if not root.is_loss:
                return
            if work.learns and is_bad_loss(output):
                context.origins.in_loss_module(loop, work, root.name, output)
            # A train step's loss comes from its backward pass. Until one has been seen to follow a batch
            # from this source, though, it may be evaluation that forgot `no_grad` and `eval`.
            if work.learns and work.source is not None and work.source.trains and not loop.look(work):
                work.scored = True
            else:
                self.score(work, root.name, output)

        return end

    def _call_inside(
        self, inside: Inside, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> End | None:
        kind = type(module)
        if kind not in self._loss_classes:
            self._loss_classes[kind] = is_loss(module)
        if self._loss_classes[kind] and not any(each.requires_grad for each in module.parameters()):
            self._context.nesting.mute = True  # The losses that it is made of are not counted again.
            return lambda output, error: self.score(inside.work, kind.__name__, output)
        context, work, look = self._context, inside.work, inside.look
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

    def score(self, work: Pass, loss_name: str, output: object) -> None:
        tensor = first_tensor(output)
        if tensor is None or not tensor.is_floating_point() or private.is_transformed(tensor):
            return
        work.scored = True
        if work.learns and graphs.note(tensor, graphs.SCORED, tag := work.tag or object()):
            work.tag = tag
        name = f"{loss_name}_output_0"
        if tensor.numel() != 1:
            tensor = private.local(tensor.detach()).float().mean()
        self._context.devices.read_scalar(work, tensor, lambda step, value: step.add_criterion(name, value))
        if not work.graph and work.criteria and not math.isfinite(work.criteria[-1][1]):
            self._context.origins.in_evaluation(work)

    def _layer_names(self, module: torch.nn.Module) -> dict[int, str]:
        if not self._context.run.recorder.catalog.wants_activations:
            return {}
        if private.is_compiled(module):
            warn_once(
                "compiled model", "a compiled model's inputs and outputs are recorded, but not its layers'"
            )
        return self._context.models.layer_names(module)


def _inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    return [*enumerate(args), *kwargs.items()]


def _call_site() -> Hashable:
    """The line of the program that called the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("otel_ml.", "torch.")):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)
