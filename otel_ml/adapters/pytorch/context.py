"""What the parts of the PyTorch adapter share."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch.nn.utils.parametrize import ParametrizationList

from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.capture import Capture
from otel_ml.adapters.pytorch.devices import Devices
from otel_ml.adapters.pytorch.evidence.movement import Movements
from otel_ml.adapters.pytorch.evidence.origin import Origins
from otel_ml.adapters.pytorch.evidence.units import Units
from otel_ml.adapters.pytorch.models import (
    ByIdentity,
    Models,
    Named,
    has_weights,
    is_loss,
    takes_time_first,
    unwrapped,
)
from otel_ml.adapters.pytorch.wrapping import Lead, Nesting
from otel_ml.recording import active
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Model, Pass, Updater
from otel_ml.recording.run import Run
from otel_ml.telemetry.stamps import now
from otel_ml.telemetry.step import Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look

_marked_step = active.step.get


class Root(Model):
    """A module that the program calls itself: a model, a loss, or one with no weights."""

    def __init__(self, module: torch.nn.Module, context: Context) -> None:
        self.module = weakref.ref(module)
        self._context = context
        inner = unwrapped(module)
        trainable = [each for each in module.parameters() if each.requires_grad]
        # A loss may hold frozen weights, as a perceptual one does. With trainable ones it is a model.
        self.is_loss = is_loss(inner) and (not trainable or private.is_loss(inner))
        self.is_model = (
            not self.is_loss and has_weights(module) and not isinstance(module, ParametrizationList)
        )
        self.embeds = any(isinstance(each, torch.nn.Embedding) for each in module.modules())
        self.name = type(inner).__name__
        self.batch_axis = int(takes_time_first(inner))  # Of its input.
        self.may_be_time_first = not self.batch_axis and any(map(takes_time_first, module.modules()))
        self._overlapping: weakref.WeakKeyDictionary[Model, bool] = weakref.WeakKeyDictionary()
        self.has_learnt = False  # It has returned from a call in training,
        self.loss_key: object = None  # and this part of its output was what was back-propagated.
        sample = trainable or list(module.parameters())
        self.probes = [weakref.ref(each) for each in (*sample[:1], *sample[1:][-1:])]

    def trainable(self) -> bool:
        return bool(self.probes) and getattr(self.probes[-1](), "requires_grad", False)

    def overlaps(self, other: Model) -> bool:
        if other not in self._overlapping:
            self._overlapping[other] = isinstance(other, Root) and (self._is_in(other) or other._is_in(self))
        return self._overlapping[other]

    def _is_in(self, other: Root) -> bool:
        """A frozen part is left out: it is in evaluation mode during training too."""
        part, whole = self.module(), other.module()
        return self.trainable() and whole is not None and any(each is part for each in whole.modules())

    def version(self) -> int:
        """It grows when its weights are changed in place."""
        probe = self.probes[-1]() if self.probes else None
        return 0 if probe is None else private.version(probe)

    def read_weights(self, step: Step, look: Look) -> None:
        self._context.capture.weights(step, look, self._context.parameters([self]))


class Context:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.habits = run.loops.habits
        self._thread = run.loops.thread
        self.lead = Lead()
        self.nesting = Nesting(self.lead)
        self.devices = Devices()
        self.updaters: ByIdentity[Updater] = ByIdentity(on_death=self.habits.remove_updater)
        self.models = Models(self.updaters)
        self.capture = Capture(run.recorder, self.models, self.devices)
        self.roots: ByIdentity[Root] = ByIdentity()
        self.origins, self.units, self.movements = Origins(self), Units(self), Movements(self)

    def loop(self) -> Loop | None:
        """None where what PyTorch does is no part of a loop of the program's."""
        if self.devices.any and self.devices.capturing():
            return None
        marked = _marked_step()
        if marked is None and (loop := self._thread.loop) is not None:
            return loop
        if marked is not None and marked.exclusive and not marked.end:
            return None
        if not self.run.recorder.awake and torch.utils.data.get_worker_info() is not None:
            return None
        return self.run.loop()

    def parameters(self, roots: Iterable[Model]) -> Named:
        modules = (root.module() for root in roots if isinstance(root, Root))
        return self.models.parameters(module for module in modules if module is not None)

    def start(self, work: Pass) -> int:
        """The time at which a phase starts, marked on the accelerator too."""
        at = now()
        if self.devices.clock is not None:
            self.devices.clock.mark(work, at)
        return at

    def stamp(self, loop: Loop, work: Pass, code: int, start: int, error: BaseException | None) -> None:
        loop.stamp(work, code, start, now() if self.devices.clock is None else self.start(work))
        if error is not None:
            work.left = True
            if isinstance(error, Exception):
                work.error = type(error).__name__
