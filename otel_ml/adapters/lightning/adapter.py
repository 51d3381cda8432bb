"""Where Lightning is patched. A trainer's list of callbacks is the user's, so we stay out of it."""

from __future__ import annotations

import sys
import threading
from typing import Any

from otel_ml.adapters.lightning import private
from otel_ml.adapters.lightning.callback import make_callback
from otel_ml.adapters.lightning.stage import EVENTS, Stage
from otel_ml.adapters.pytorch.wrapping import End
from otel_ml.adapters.trainers.adapter import TrainerAdapter
from otel_ml.adapters.wrapping import argument
from otel_ml.recording.run import Run
from otel_ml.telemetry.stamps import CHECKPOINT, DATA, FORWARD, now

__all__ = ["LightningAdapter", "make_callback"]

_STEP_METHODS = {"training_step", "validation_step", "test_step", "predict_step"}


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.stages: list[Stage] = []  # A hook may run another trainer.


class LightningAdapter(TrainerAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self._thread = _PerThread()

    def instrument(self) -> None:
        package: Any = sys.modules[self.module]
        dispatcher = private.dispatcher(self.module)
        effect = "steps are counted as in plain PyTorch, unless you pass otel_ml.callback('lightning')"
        self.automatic = self.wrap(dispatcher, "_call_callback_hooks", self._hooks, effect)
        if self.automatic:
            loader = getattr(package.utilities, "CombinedLoader", None)
            if self.wrap(loader, "__next__", self._fetch, "only a DataLoader's wait is measured"):
                self.wrap(loader, "__iter__", self._fetch)
                self.timed.add(DATA)
            if self.wrap(dispatcher, "_call_strategy_hook", self._step, "only calls of modules are forward"):
                self.timed.add(FORWARD)
            if self.wrap(package.Trainer, "save_checkpoint", self._save, "only torch.save is a checkpoint"):
                self.timed.add(CHECKPOINT)
            results = private.results_class(self.module)
            self.wrap(
                results, "update_metrics", self._log, "an eval step's loss is not taken from `self.log`"
            )
        self.warn_on_use(package.Trainer)

    def hear(self, trainer: Any, hook: str, args: tuple[Any, ...]) -> Stage | None:
        """Returns the stage that the hook is of, unless that is over or is not listening."""
        event, stages = EVENTS.get(hook), self._thread.stages
        stage = stages[-1] if stages and stages[-1].trainer() is trainer else None
        if event == "opens" or (stage is None and event in ("epoch_begins", "batch_begins")):
            stages.append(stage := Stage(self, trainer))
        if stage is None or (stage.in_hook and event != "closes"):
            return None
        if event == "closes":
            stages.pop()
        if event is not None:
            stage.hear(event, trainer, args)
        return stage

    def _hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`_call_callback_hooks(trainer, hook, *args)`. We come before the callbacks."""
        stage = self.hear(args[0], args[1], args[2:])
        if stage is None:
            return None
        stage.in_hook = True
        return lambda result, error: setattr(stage, "in_hook", False)

    def _fetch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        stages = self._thread.stages
        if not stages or (begun := stages[-1].fetch_begins(args[0].flattened)) is None:
            return None
        track, start = begun
        return lambda batch, error: track.stamp(DATA, start, now())

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`_call_strategy_hook(trainer, hook, *args)`. A step's method is no module's call."""
        stages = self._thread.stages
        if args[1] not in _STEP_METHODS or not stages:
            return None
        stage = stages[-1]
        stage.forward_begins()
        return lambda output, error: stage.forward_ends()

    def _save(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if not (stages := self._thread.stages):
            return None
        track, start = stages[-1].train, now()
        return lambda result, error: track.stamp(CHECKPOINT, start, now())

    def _log(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`_ResultCollection.update_metrics(key, value, batch_size)`."""
        if stages := self._thread.stages:
            name = private.logged_name(args[0], argument(args, kwargs, 1, "key"))
            stages[-1].logs(name, argument(args, kwargs, 2, "value"))
        return None
