"""One `fit`, `validate`, `test` or `predict`: Lightning's hooks become steps."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from otel_ml._faults import warn_once
from otel_ml.adapters.lightning import private
from otel_ml.adapters.lightning.updates import Update, first_step, is_last_step
from otel_ml.adapters.trainers.adapter import TrainerAdapter
from otel_ml.adapters.trainers.gaps import ANY, Gaps
from otel_ml.adapters.trainers.track import Track
from otel_ml.telemetry.stamps import BACKWARD, CHECKPOINT, DATA, FORWARD, OPTIMIZER, now
from otel_ml.telemetry.step import EVAL, PREDICT, TRAIN

_INFERENCE_HOOKS = {
    "start": "inference_begins",
    "batch_start": "batch_begins",
    "batch_end": "batch_ends",
    "epoch_end": "batches_end",
    "end": "inference_ends",
}
# Lightning's hooks, and the methods of `Stage` that take them.
EVENTS = {
    "setup": "opens",
    "teardown": "closes",
    "on_exception": "closes",
    "on_sanity_check_end": "sanity_check_ends",
    "on_train_epoch_start": "epoch_begins",
    "on_train_batch_start": "batch_begins",
    "on_before_backward": "backward_begins",
    "on_after_backward": "backward_ends",
    "on_before_optimizer_step": "update_begins",
    "on_train_batch_end": "batch_ends",
    "on_train_epoch_end": "epoch_ends",
    "on_train_end": "training_ends",
    "on_save_checkpoint": "checkpoint_begins",
    **{
        f"on_{loop}_{hook}": event
        for loop in ("validation", "test", "predict")
        for hook, event in _INFERENCE_HOOKS.items()
    },
}
_GAPS = {
    **{(before, "batch_begins"): DATA for before in ("epoch_begins", "batch_ends")},
    **{(before, "batch_begins"): DATA for before in ("inference_begins", "inference_ends")},
    **{("batch_begins", after): FORWARD for after in ("backward_begins", "update_begins", "batch_ends")},
    ("backward_begins", "backward_ends"): BACKWARD,
    **{("update_begins", after): OPTIMIZER for after in ("update_begins", "batch_ends")},
    ("checkpoint_begins", ANY): CHECKPOINT,
}
_SANITY_CHECK = "sanity_check"
_INFERENCE_MODES = {"validate": EVAL, "test": EVAL, "predict": PREDICT}
_SPLIT = "(val|valid|validation|eval|test)"
_LOSS_NAME = re.compile(f"({_SPLIT}[_/.-]?)?loss|loss[_/.-]{_SPLIT}", re.IGNORECASE)


class Stage:
    def __init__(self, adapter: TrainerAdapter, trainer: Any) -> None:
        self.trainer = weakref.ref(trainer)
        self.in_hook = False  # A loop that a callback runs, as the tuner does, is no part of the training.
        self.train = Track(adapter.run, adapter.tensors, TRAIN)
        self._adapter, self._tensors = adapter, adapter.tensors
        self._gaps = Gaps(_GAPS, set(_GAPS.values()) if self._tensors.watched else adapter.timed)
        self._inference: Track | None = None
        self._update: Update | None = None
        self._numbered = False
        self._forward_since = 0
        self._logged: dict[Track, private.Logged | None] = {}
        self._uncollected: Track | None = None  # Its batch has ended, and may have logged more since.
        self._loader_batch_size: int | None = None
        if adapter.run.profiling.asked_for and _profiles_itself(trainer):
            # It starts by a schedule, and two of torch's profilers at once crash the process.
            warn_once("profile", "OTEL_ML_PROFILE_STEPS has no effect: the trainer has a PyTorchProfiler")
            adapter.run.profiling.close()

    def hear(self, event: str, trainer: Any, args: tuple[Any, ...]) -> None:
        gap = self._gaps.until(event)
        if _stage_of(trainer) == _SANITY_CHECK and event not in ("closes", "sanity_check_ends"):
            return
        if gap is not None:
            (self.train if gap[0] == CHECKPOINT else self._inference or self.train).stamp(*gap)
        if (method := getattr(self, f"_{event}", None)) is not None:
            method(trainer, *args)

    # What patches report

    def fetch_begins(self, loaders: list[Any]) -> tuple[Track, int] | None:
        trainer = self.trainer()
        if trainer is None or _stage_of(trainer) == _SANITY_CHECK or self.in_hook:
            return None
        self._collect()
        sizes = {getattr(each, "batch_size", None) for each in loaders}
        self._loader_batch_size = size if isinstance(size := sizes.pop(), int) and not sizes else None
        track = self._track(trainer)
        return track, track.fetch_begins()

    def forward_begins(self) -> None:
        self._forward_since = now()

    def forward_ends(self) -> None:
        """When the step's method returns, or sooner if it runs a backward pass itself."""
        start, self._forward_since = self._forward_since, 0
        if start and (track := self._working()) is not None:
            track.stamp(FORWARD, start, now())

    def _working(self) -> Track | None:
        """That of the batch under way, if it is recorded."""
        track = self._inference or self.train
        return track if track.step is not None and not track.done and not self.in_hook else None

    def logs(self, name: str, value: object) -> None:
        if (track := self._inference) is not None and not track.done and _LOSS_NAME.fullmatch(name):
            track.name_loss(value)

    # Hooks

    def _closes(self, trainer: Any, error: object = None) -> None:
        failure = error if isinstance(error, BaseException) else None
        try:
            if self._inference is not None:
                self._inference.close(failure)
            self._collect()
        finally:
            self.train.close(failure)

    def _sanity_check_ends(self, trainer: Any) -> None:
        self.train.forget_waits()

    def _epoch_begins(self, trainer: Any) -> None:
        self._log(self.train, private.Logged.of_epoch)
        if self.train.done:
            self.train.end()
        self.train.start_again()

    def _batch_begins(self, trainer: Any, *_: object) -> None:
        self._collect()
        track, module = self._track(trainer), trainer.lightning_module
        if track not in self._logged:
            self._tensors.introduce(module)
            self._logged[track] = self._find_logged(trainer) if track.mode != PREDICT else None
        if track is self.train and not self._numbered:
            track.resume_at(first_step(trainer))
            self._numbered = True
        if (step := track.begin()) is not None:
            if not self._tensors.watched:
                self._tensors.weights(step, module)
            if track is self.train:
                self._update = Update(trainer, step, self._tensors)

    def _backward_begins(self, trainer: Any, loss: Any) -> None:
        self.forward_ends()
        if self._update is not None and self._inference is None:
            self._update.before_backward(trainer, loss)

    def _backward_ends(self, trainer: Any) -> None:
        if self._update is not None and self._inference is None:
            self._update.after_backward(trainer)

    def _update_begins(self, trainer: Any, optimizer: Any, *_: object) -> None:
        if self._update is not None and self._inference is None:
            self._update.before_optimizer_step(trainer, optimizer)

    def _batch_ends(self, trainer: Any, outputs: Any, batch: Any, *_: object) -> None:
        if (track := self._working()) is None:
            return
        track.count(batch, self._loader_batch_size)
        self._uncollected = track
        if DATA not in self._adapter.timed:
            self._collect()
        if track is not self.train:
            if track.mode == EVAL:
                self._take_loss(track, outputs)
            track.finish()
        elif self._update is not None and self._update.is_over(trainer):
            self._update.complete()
            self._update = None
            track.finish(stay=DATA not in self._adapter.timed and _saves_last(trainer))

    def _epoch_ends(self, trainer: Any) -> None:
        self._collect()
        if not self.train.done and trainer.lightning_module.automatic_optimization:
            self.train.end()  # The epoch was cut short, and its gradients will be thrown away.
            self._update = None
        self.train.rest()

    def _training_ends(self, trainer: Any) -> None:
        self._log(self.train, private.Logged.of_epoch)
        self.train.rest()

    def _inference_begins(self, trainer: Any) -> None:
        self._track(trainer).start_again()

    def _batches_end(self, trainer: Any) -> None:
        self._collect()
        if self._inference is not None:
            self._inference.end()

    def _inference_ends(self, trainer: Any) -> None:
        track, self._inference = self._inference, None
        if track is not None:
            track.close()
            self._log(track, private.Logged.of_epoch)
            self._logged.pop(track, None)
            self.train.start_again()

    def _track(self, trainer: Any) -> Track:
        if (mode := _INFERENCE_MODES.get(_stage_of(trainer))) is None:
            return self.train
        if self._inference is None:
            self._collect()
            self.train.make_way(stay=self.train.done and _saves_last(trainer))
            self._inference = Track(self._adapter.run, self._tensors, mode)
        return self._inference

    def _take_loss(self, track: Track, outputs: object) -> None:
        if not isinstance(outputs, Mapping):
            track.suggest_loss(outputs)
        elif "loss" in outputs:
            track.name_loss(outputs["loss"])

    def _find_logged(self, trainer: Any) -> private.Logged | None:
        try:
            return private.Logged(trainer)
        except AttributeError as error:
            self._adapter.missing(error.name or "results", "what `self.log` is given is not recorded")
            return None

    def _collect(self) -> None:
        track, self._uncollected = self._uncollected, None
        if track is not None:
            self._log(track, private.Logged.of_step)

    def _log(self, track: Track, read: Callable[[private.Logged], dict[str, Any]]) -> None:
        if (logged := self._logged.get(track)) is not None and (values := read(logged)):
            track.log(values)


def _stage_of(trainer: Any) -> str:
    """The trainer's properties for each stage compare enums, which is too slow for every hook."""
    return getattr(trainer.state.stage, "value", "")


def _profiles_itself(trainer: Any) -> bool:
    return any(each.__name__ == "PyTorchProfiler" for each in type(trainer.profiler).__mro__)


def _saves_last(trainer: Any) -> bool:
    """Then the step stays open for its checkpoint, which no later step could take."""
    return is_last_step(trainer) and bool(trainer.checkpoint_callbacks)
