"""The events of a Trainer become steps. Its methods named `on_...` are those of a `TrainerCallback`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from otel_ml.adapters.trainers.adapter import TrainerAdapter
from otel_ml.adapters.trainers.gaps import ANY, Gaps
from otel_ml.adapters.trainers.track import Track
from otel_ml.adapters.transformers import private
from otel_ml.telemetry.stamps import CHECKPOINT, DATA, OPTIMIZER, now
from otel_ml.telemetry.step import EVAL, GRAD_NORM, LEARNING_RATE, PREDICT, TRAIN, Step

_GAPS = {
    (ANY, "on_step_begin"): DATA,
    ("on_pre_optimizer_step", "on_optimizer_step"): OPTIMIZER,
    (ANY, "on_save"): CHECKPOINT,
}
# We record these ourselves. The Trainer's norm is infinite whenever a loss scaler overflows.
_OF_EVERY_STEP = (GRAD_NORM, LEARNING_RATE)


class Event(NamedTuple):
    name: str
    args: Any  # The TrainingArguments.
    state: Any
    model: Any
    optimizer: Any
    values: Mapping[str, Any]  # Logs or metrics.


class Progress:
    """Of one `train`, with the evaluations in it; or of those outside any."""

    def __init__(self, adapter: TrainerAdapter) -> None:
        self.train: Track | None = None
        self.inference: Track | None = None
        self._adapter, self._tensors = adapter, adapter.tensors
        self._gaps = Gaps(_GAPS, adapter.timed | ({DATA, OPTIMIZER} if self._tensors.watched else set()))
        self._evaluated: Track | None = None  # Its metrics are yet to be logged.
        self._saves_last = False
        self._counted = False  # The step's batches were seen as they were fetched.
        self._waiting_since = 0

    def hear(self, event: Event) -> None:
        if (gap := self._gaps.until(event.name)) is not None and self.train is not None:
            self.train.stamp(*gap)
        getattr(self, event.name)(event)

    def close(self, error: BaseException | None = None) -> None:
        train, self.train = self.train, None
        try:
            self.inference_ends(error)
        finally:
            if train is not None:
                train.close(error)

    # What patches report

    def fetched(self, batches: list[Any]) -> None:
        if self.train is not None:
            for batch in batches:
                self.train.count(batch)
            self._counted = True

    def inference_begins(self, mode: str) -> Track:
        if self.train is not None:
            self.train.make_way(stay=self._saves_last)
        self.inference = Track(self._adapter.run, self._tensors, mode)
        self._waiting_since = now()
        return self.inference

    def batch_begins(self, model: Any, batch: object) -> None:
        if (track := self.inference) is not None and track.step is None:
            if self._waiting_since:
                track.stamp(DATA, self._waiting_since, now())
            track.count(batch)
            self._begin(track, model)

    def inference_ends(self, error: BaseException | None = None) -> None:
        track, self.inference = self.inference, None
        if track is not None:
            track.close(error)
            self._evaluated = track
            if self.train is not None:
                self.train.start_again()

    # Events

    def on_train_begin(self, event: Event) -> None:
        self.close()  # An attempt that ran out of memory is followed by another, with smaller batches.

    def on_epoch_begin(self, event: Event) -> None:
        track = self._training(event)
        track.end()
        track.start_again()

    def on_step_begin(self, event: Event) -> None:
        self._evaluated = None
        self._begin(self._training(event), event.model)

    def on_substep_end(self, event: Event) -> None:
        if self.train is None or (step := self.train.step) is None or self._tensors.watched:
            return
        variables = private.training_variables()
        if private.LOSS not in variables:
            self._adapter.missing(private.LOSS, "only the logged loss is recorded unless PyTorch is patched")
        self._tensors.add_loss(step, variables.get(private.LOSS))
        if not self._counted:
            self.train.count(variables.get(private.BATCH))

    def on_pre_optimizer_step(self, event: Event) -> None:
        if self.train is not None and self.train.step is not None and not self._tensors.watched:
            self._tensors.update_begins(self.train.step, event.optimizer)
            self._read_gradients(self.train.step, event)

    def on_optimizer_step(self, event: Event) -> None:
        if self.train is not None and (step := self.train.step) is not None and not self._tensors.watched:
            step.skipped = bool(getattr(event.optimizer, "step_was_skipped", False))
            step.scaled = getattr(event.optimizer, "scaler", None) is not None
            self._tensors.optimizer_state(step, event.optimizer)

    def on_step_end(self, event: Event) -> None:
        if self.train is not None:
            self.on_substep_end(event)
            self._counted = False
            # The last step stays open for its checkpoint, which no later step could take.
            is_last = event.state.global_step >= event.state.max_steps
            self._saves_last = is_last and event.args.save_strategy != "no"
            self.train.finish(stay=self._saves_last)

    def on_epoch_end(self, event: Event) -> None:
        if self.train is not None:
            if not self.train.done:
                self.train.end()
            self.train.rest()

    def on_train_end(self, event: Event) -> None:
        self.close()

    def on_prediction_step(self, event: Event) -> None:
        track = self.inference
        if track is None and (self.train is not None or not self._tensors.watched):
            track = self._find_inference()  # Or else PyTorch's adapter has already begun to count.
        if track is not None:
            self._begin(track, event.model)  # If its start was not seen, it starts where the last ended.
            track.finish()
            # With these settings, the Trainer has more to do before it asks for the next batch.
            busy = event.args.batch_eval_metrics or event.args.eval_accumulation_steps
            self._waiting_since = 0 if busy else now()

    def on_log(self, event: Event) -> None:
        values = {name: value for name, value in event.values.items() if name not in _OF_EVERY_STEP}
        if (track := self.inference or self._evaluated or self.train) is not None:
            track.log(values)
        else:
            self._adapter.run.settle_loop()
            self._tensors.log(values, self._adapter.run.recorder.afterthought())

    def on_evaluate(self, event: Event) -> None:
        self.inference_ends()
        self._evaluated = None

    def on_predict(self, event: Event) -> None:
        self.inference_ends()
        self.on_log(event)  # The Trainer logs only an evaluation's metrics.
        self._evaluated = None

    def on_save(self, event: Event) -> None:
        """It only ends a gap."""

    def _training(self, event: Event) -> Track:
        """Not sooner: a subclass with a loop of its own may announce no step, and is left to PyTorch."""
        if self.train is None:
            self.train, self._saves_last = Track(self._adapter.run, self._tensors, TRAIN), False
            self.train.resume_at(event.state.global_step)
        return self.train

    def _begin(self, track: Track, model: Any) -> None:
        if (step := track.begin()) is not None and isinstance(model, torch.nn.Module):
            self._tensors.introduce(model)
            if not self._tensors.watched:
                self._tensors.weights(step, model)

    def _find_inference(self) -> Track | None:
        """No event comes before the first batch's end."""
        if (call := private.inference_call()) is None:
            self._adapter.missing("start_time in evaluate", "a callback records no eval or predict steps")
            return None
        name, started = call
        start = now() - int(max(time.time() - started, 0) * 1e9)
        track = self.inference_begins(PREDICT if name == "predict" else EVAL)
        track.started_at(start)
        return track

    def _read_gradients(self, step: Step, event: Event) -> None:
        """They have been clipped, by a factor that follows from their norm before."""
        norm, limit = private.training_variables().get(private.NORM), event.args.max_grad_norm
        self._tensors.scalar(step, norm, lambda step, value: step.set_norm(0, value))
        if step.due and (isinstance(norm, torch.Tensor) or not limit):
            factor = (limit / (norm + 1e-6)).clamp(max=1.0) if limit and norm is not None else None
            self._tensors.gradients(step, event.model, factor)


EVENTS = frozenset(name for name in vars(Progress) if name.startswith("on_"))
