"""Where the Hugging Face Trainer is patched. Its list of callbacks is left as the user made it."""

from __future__ import annotations

import sys
import threading
from typing import Any

from otel_ml.adapters.pytorch.wrapping import End
from otel_ml.adapters.trainers.adapter import TrainerAdapter
from otel_ml.adapters.transformers.progress import EVENTS, Event, Progress
from otel_ml.adapters.wrapping import argument
from otel_ml.recording.run import Run
from otel_ml.telemetry.stamps import CHECKPOINT, DATA, now
from otel_ml.telemetry.step import EVAL, PREDICT


def make_callback(name: str) -> Any:
    from otel_ml.adapters.transformers.callback import OtelMlCallback

    return OtelMlCallback()


class _PerThread(threading.local):
    progress: Progress | None = None
    fetched_at: int | None = None
    saving = False


class TransformersAdapter(TrainerAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self._thread = _PerThread()
        self._predicting: set[type] = set()  # Classes whose `prediction_step` is wrapped.

    @property
    def progress(self) -> Progress:
        if self._thread.progress is None:
            self._thread.progress = Progress(self)
        return self._thread.progress

    def instrument(self) -> None:
        module: Any = sys.modules[self.module]
        trainer, handler = module.Trainer, getattr(module, "CallbackHandler", None)
        effect = "steps are counted as in plain PyTorch, unless you pass otel_ml.callback('transformers')"
        self.automatic = self.wrap(handler, "call_event", self._event, effect)
        if self.automatic:
            self.wrap(trainer, "train", self._train, "a step that fails is not marked")
            self.wrap(trainer, "evaluation_loop", self._evaluate, "eval and predict steps have no phases")
            if self.wrap(trainer, "get_batch_samples", self._fetch, "only a DataLoader's wait is measured"):
                self.wrap(trainer, "_get_num_items_in_batch", self._fetch_ends)
                self.timed.add(DATA)
            self.wrap(trainer, "save_model", self._save)
            if self.wrap(trainer, "_save_checkpoint", self._save):
                self.timed.add(CHECKPOINT)
        self.warn_on_use(trainer)

    def _event(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`call_event(event, args, state, control)`. Callbacks run inside the step, at its start and end."""
        handler, name = args[:2]
        if name not in EVENTS:
            return None
        values = kwargs.get("logs") or kwargs.get("metrics") or {}
        event = Event(name, args[2], args[3], handler.model, handler.optimizer, values)
        if name in ("on_log", "on_prediction_step"):  # Callbacks may add to the logs.
            return lambda control, error: self.progress.hear(event) if error is None else None
        self.progress.hear(event)
        return None

    def _train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End:
        thread = self._thread
        outer, progress = thread.progress, Progress(self)
        thread.progress = progress

        def end(output: Any, error: BaseException | None) -> None:
            thread.progress = outer
            progress.close(error)

        return end

    def _fetch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        thread, progress = self._thread, self.progress
        if (track := progress.train) is None:
            return None
        start, thread.fetched_at = track.fetch_begins(), None

        def end(result: Any, error: BaseException | None) -> None:
            track.stamp(DATA, start, thread.fetched_at or now())
            if error is None:
                progress.fetched(result[0])

        return end

    def _fetch_ends(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The rest of `get_batch_samples` waits for the other ranks, not for data."""
        self._thread.fetched_at = now()

    def _save(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        thread = self._thread
        if thread.saving or (track := self.progress.train) is None:
            return None
        start, thread.saving = now(), True

        def end(result: Any, error: BaseException | None) -> None:
            thread.saving = False
            track.stamp(CHECKPOINT, start, now())

        return end

    def _evaluate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        progress = self.progress
        progress.inference_ends()
        # An override need not call the Trainer's own, as Seq2SeqTrainer's does not when it generates.
        owner = next((each for each in type(args[0]).__mro__ if "prediction_step" in vars(each)), None)
        if owner is not None and owner not in self._predicting:
            self._predicting.add(owner)
            self.wrap(owner, "prediction_step", self._predict)
        predicts = str(argument(args, kwargs, 2, "description")).startswith("Predict")
        progress.inference_begins(PREDICT if predicts else EVAL)
        return lambda output, error: progress.inference_ends(error)

    def _predict(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """`prediction_step(model, inputs)`, which returns the loss, the logits and the labels."""
        progress = self.progress
        if (track := progress.inference) is None:
            return None
        progress.batch_begins(args[0].model, argument(args, kwargs, 2, "inputs"))
        return lambda output, error: track.name_loss(output[0] if isinstance(output, tuple) else None)
