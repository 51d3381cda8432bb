"""What the parts of the MXNet adapter share."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from mxnet import gluon

from otel_ml.adapters.mxnet import private
from otel_ml.adapters.mxnet.batches import Means
from otel_ml.adapters.mxnet.capture import Capture
from otel_ml.adapters.mxnet.engine import Engine
from otel_ml.adapters.mxnet.models import Named, Names, blocks_in, is_loss, parameters_in
from otel_ml.adapters.mxnet.wrapping import Nesting
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Model, Pass, Updater
from otel_ml.recording.run import Run
from otel_ml.telemetry.stamps import now
from otel_ml.telemetry.step import Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look


class Root(Model):
    """A block that the program calls itself: a model, a loss, or one with no weights."""

    def __init__(self, block: Any, context: Context) -> None:
        self.block = weakref.ref(block)
        self._context = context
        parameters = parameters_in(block)
        trainable = [each for each in parameters if each.grad_req != "null"]
        # A loss may hold frozen weights, as a perceptual one does. With trainable ones it is a model.
        self.is_loss = is_loss(block) and not trainable
        self.is_model = bool(parameters) and not self.is_loss
        self.embeds = any(isinstance(each, gluon.nn.Embedding) for each in blocks_in(block))
        self.deferred = any(map(private.is_deferred, parameters))
        self._probes = [weakref.ref(each) for each in reversed(trainable or parameters)]
        if (trainer := self.trainer()) is not None:
            context.updater(trainer)  # It may be older than our patches.

    def trainable(self) -> bool:
        return any(getattr(probe(), "grad_req", "null") != "null" for probe in self._probes)

    def trainer(self) -> Any:
        return next(filter(None, (private.trainer_of(probe()) for probe in self._probes)), None)

    def read_weights(self, step: Step, look: Look) -> None:
        self._context.capture.weights(step, look, self._context.parameters([self]))


class Notes:
    """What we know of a pass beyond what its loop does."""

    def __init__(self) -> None:
        self.devices: dict[Any, int] = {}  # The samples that its first model was given on each.
        self.criteria = Means()
        self.losses = Means()  # Shared by the passes of one update.
        self.warms_up = False  # It is one call, which gave a model's parameters their shapes.

    @classmethod
    def of(cls, work: Pass) -> Notes:
        if not isinstance(work.tag, Notes):
            work.tag = cls()
        return work.tag


class Context:
    def __init__(self, run: Run) -> None:
        self.run, self.habits = run, run.loops.habits
        self.nesting, self.names = Nesting(), Names()
        self.engine = Engine(run.recorder)
        self.capture = Capture(run.recorder, self.engine, self.names)
        self.roots: weakref.WeakKeyDictionary[Any, Root] = weakref.WeakKeyDictionary()
        self.updaters: weakref.WeakKeyDictionary[Any, Updater] = weakref.WeakKeyDictionary()

    def loop(self) -> Loop | None:
        """None where what MXNet does is no part of a loop of the program's."""
        marked = self.run.current()
        if marked is not None and marked.exclusive:
            return None
        return None if not self.run.recorder.awake and private.in_loader_worker() else self.run.loop()

    def running_loop(self) -> Loop | None:
        """For what only adds to a loop, and starts none."""
        return None if self.run.loops.thread.loop is None and self.run.current() is None else self.loop()

    def updater(self, trainer: Any, *, seen_born: bool = False) -> Updater:
        updater = self.updaters.get(trainer)
        if updater is None:
            updater = self.updaters[trainer] = self.habits.add_updater(seen_born=seen_born)
            weakref.finalize(trainer, self.habits.remove_updater, updater).atexit = False
            # Named now, so that the plain names are not taken by a teacher or a target network.
            updater.parameters = frozenset(id(each) for _, each in self.trained_by(trainer))
        return updater

    def trained_by(self, trainer: Any) -> Named:
        return self.names.named(private.parameters_of(trainer) or ())

    def parameters(self, roots: Iterable[Model]) -> Named:
        blocks = [root.block() for root in roots if isinstance(root, Root)]
        found = {id(each): each for block in blocks if block is not None for each in parameters_in(block)}
        return self.names.named(found.values())

    def stamp(self, loop: Loop, work: Pass, code: int, start: int, error: BaseException | None) -> None:
        loop.stamp(work, code, start, now())
        if isinstance(error, Exception):
            work.error = type(error).__name__

    def forget_warm_up(self, loop: Loop) -> None:
        """Training is about to start, so a call that only initialised the model was no step."""
        work = loop.work
        if work is None or not (isinstance(work.tag, Notes) and work.tag.warms_up):
            return
        if not (work.scored or work.saved or self.run.current()):
            loop.work = loop.latest = None
