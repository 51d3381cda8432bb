"""Calls of blocks: the forward phase, what loss blocks return, and activations."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from mxnet import autograd

from otel_ml._faults import warn_once
from otel_ml.adapters.mxnet import private
from otel_ml.adapters.mxnet.batches import first_array
from otel_ml.adapters.mxnet.context import Context, Notes, Root
from otel_ml.adapters.mxnet.models import blocks_in, is_loss
from otel_ml.adapters.mxnet.wrapping import End
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Pass
from otel_ml.telemetry.stamps import FORWARD, now

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look

_HYBRIDIZED = "a hybridized block's inputs and outputs are recorded, but not its layers'"


@dataclass
class Inside:
    """A running block whose parts are looked at: for a loss, or, with `layers`, for activations."""

    work: Pass
    look: Look
    layers: bool


class Forward:
    def __init__(self, context: Context) -> None:
        self._context = context

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        context, block, inputs = self._context, args[0], args[1:]
        if (first := first_array(inputs)) is None:
            # It is traced with symbols, or takes a batch of its own kind, whose arrays its parts will get.
            context.nesting.mute = False
            return None
        if (inside := context.nesting.inside) is not None:
            return self._call_inside(inside, block, inputs)
        if (root := context.roots.get(block)) is None:
            root = context.roots[block] = Root(block, context)
        loop = context.loop() if root.is_model else context.running_loop()
        if loop is None:
            return None
        if root.is_model:
            return self._call_model(loop, root, block, inputs, first)
        if (work := loop.work) is None or (work.exhausted and not root.is_loss):
            return None
        return self._call_other(loop, work, root, block, inputs)

    def _call_model(self, loop: Loop, root: Root, block: Any, inputs: tuple[Any, ...], first: Any) -> End:
        context = self._context
        deferred, root.deferred = root.deferred, False
        work, is_first = self._enter(loop, root, inputs, first)
        Notes.of(work).warms_up = deferred and not (work.graph or work.fetches)
        look: Look = ()
        if is_first and (look := loop.look(work)) and loop.ran_before(root):
            look = loop.look(work, first_of_step=True)
        layers = bool(look) and context.run.recorder.catalog.wants_activations
        if look:
            root.read_weights(work, look)
        if layers:
            self._note_hybridized(block)
            context.capture.activations(work, look, f"{context.names.of(block)}_input", Keys.INPUTS, inputs)
        if look or not work.learns:
            context.nesting.inside, context.nesting.mute = Inside(work, look, layers), False
        start = now()

        def end(output: Any, error: BaseException | None) -> None:
            context.stamp(loop, work, FORWARD, start, error)
            if look and error is None:
                root.read_weights(work, look)  # Those whose initialisation was deferred until this call.
                if layers:
                    name = f"{context.names.of(block)}_output"
                    context.capture.activations(work, look, name, Keys.OUTPUTS, output)

        return end

    def _enter(self, loop: Loop, root: Root, inputs: tuple[Any, ...], first: Any) -> tuple[Pass, bool]:
        """The pass that this call belongs to, and whether it is the model's first in it."""
        work, device, shape = loop.work, first.context, first.shape
        calls = () if work is None else work.models
        if work is None or calls[:1] != (root,) or device in Notes.of(work).devices:
            graph, training = autograd.is_recording(), autograd.is_training()
            if graph:
                self._context.forget_warm_up(loop)
            site = None if graph and training else _call_site()
            work = loop.forward(now(), root, graph=graph, training=training, site=site)
        if work.models[0] is root and device not in (devices := Notes.of(work).devices):
            devices[device] = shape[0] if shape else 1  # Each has its part of the batch.
            work.labelled = work.parts > len(inputs)
            if root.embeds and len(shape) == 2:
                work.tokens += shape[0] * shape[1]
            if not work.fetches:
                work.sizes = []
            if not work.size_is_sure:
                work.given(sum(devices.values()))
        return work, work.models is not calls

    def _call_other(self, loop: Loop, work: Pass, root: Root, block: Any, inputs: tuple[Any, ...]) -> End:
        """A block with no weights of its own to learn. It adds to the pass under way, and starts none."""
        context = self._context
        look = loop.look(work) if root.is_loss else ()
        if not root.is_loss:
            context.nesting.inside, context.nesting.mute = Inside(work, (), False), False
        elif look:
            name = f"{context.names.of_loss(block, work)}_input"
            context.capture.activations(work, look, name, Keys.LAYERS, inputs)
        start = now()

        def end(output: Any, error: BaseException | None) -> None:
            context.stamp(loop, work, FORWARD, start, error)
            if root.is_loss:
                self._score(work, look, block, output)

        return end

    def _call_inside(self, inside: Inside, block: Any, inputs: tuple[Any, ...]) -> End | None:
        context, work, look = self._context, inside.work, inside.look
        if is_loss(block):  # The losses that it is made of stay muted, and are not counted again.
            return lambda output, error: self._score(work, look, block, output)
        context.nesting.mute = False
        if not inside.layers:
            return None
        name = context.names.of(block)
        context.capture.activations(work, look, f"{name}_input", Keys.LAYERS, inputs)
        return lambda output, error: context.capture.activations(
            work, look, f"{name}_output", Keys.LAYERS, output
        )

    def _score(self, work: Pass, look: Look, block: Any, output: Any) -> None:
        if (loss := first_array(output)) is None:
            return
        work.scored = True
        context = self._context
        name = f"{context.names.of_loss(block, work)}_output"
        if work.learns and not look:
            return  # A train step's loss comes from its backward pass.
        if look:
            context.capture.activations(work, look, name, Keys.LOSSES, [loss])
        mean = Notes.of(work).criteria.add(name, loss)
        context.engine.fetch_later(
            work, loss, lambda step, values: step.add_criterion(f"{name}_0", mean.share(values))
        )

    def _note_hybridized(self, block: Any) -> None:
        catalog = self._context.run.recorder.catalog
        only_ends = (catalog.is_chosen(Keys.INPUTS) or catalog.is_chosen(Keys.OUTPUTS)) and not any(
            map(catalog.is_chosen, (Keys.LAYERS, Keys.ALL))
        )
        if not only_ends and any(
            private.is_hybridized(each) and blocks_in(each)[1:] for each in blocks_in(block)
        ):
            warn_once("hybridized", _HYBRIDIZED)


def _call_site() -> Hashable:
    """The line of the program that called the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("otel_ml.", "mxnet.")):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)
