"""One call of `fit`, `evaluate`, `predict` or `*_on_batch`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from otel_ml.adapters.driving import Driver
from otel_ml.adapters.keras import arrays, private
from otel_ml.adapters.keras.capture import Capture
from otel_ml.adapters.keras.contexts import Runner, SharedContext, in_own_context
from otel_ml.adapters.keras.notes import Board, Kind, Note, Packing, here, safely
from otel_ml.adapters.keras.sheet import Sheet
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.run import MarkedStep
from otel_ml.telemetry.stamps import PAUSE, now
from otel_ml.telemetry.step import BATCH_SIZE, EVAL, LOSS, PREDICT, TRAIN


class Fitting:
    """It hears this thread's notes from when it is made until `close`."""

    def __init__(
        self, capture: Capture, model: Any, mode: str, backend: str, *, single: bool = False
    ) -> None:
        capture.prepare()
        self._capture, self.model, self.mode, self._backend = capture, model, mode, backend
        self._outer = here.listener, here.deaf
        outer = here.listener
        validating = (
            mode == EVAL and isinstance(outer, Fitting) and outer.mode == TRAIN and outer.model is model
        )
        self._prefix = "val_" if validating else ""
        self._single = single
        self._starts_training = mode == TRAIN
        self._at_once = 1 if single or mode == PREDICT else getattr(model, "steps_per_execution", 1)
        self._left = 0  # Of the batches in this execution.
        looped = self._at_once > 1 and backend != "torch"
        self._in_context: Runner = SharedContext() if looped else in_own_context
        self._sheet: Sheet | None = None
        self._may_postpone = self._at_once == 1 and not single and mode != PREDICT
        self._offered: Packing | None = None  # The last that was taken at once.
        self._steady: Packing | None = None  # That, once it has made an ordinary step.
        self._postponed: tuple[Packing, Sequence[Any]] | None = None
        self._stamps: list[tuple[int, int, int]] = []
        self._epoch_ended = 0
        self._mean = 0.0, 0.0  # The total and count of Keras's running loss, where no notes come.
        self._running = False
        self._batch = 0
        self._borrowed: MarkedStep | None = None
        self.in_callbacks = False
        self._driver = Driver(capture.run, exclusive=True, profiler=backend)
        Board.model_names.add(model.name)
        capture.fitting += 1
        here.listener, here.deaf = self, True
        if mode == TRAIN and getattr(model, "optimizer", None) is not None:
            capture.describe(model.optimizer)

    def batch_begins(self, batch: int = 0) -> None:
        self._batch, self._left = batch, self._at_once
        self._in_context(self._begin)

    def batch_runs(self) -> None:
        self._running, here.deaf = True, False

    def batch_ran(self, logs: Any) -> None:
        self._running, here.deaf = False, True
        if self._postponed is not None and self._sheet is not None and logs.__class__ is dict:
            step = self._sheet.step
            step.postponed = partial(safely, _file_later, self._sheet, *self._postponed, logs.copy())
            step.has_values, self._sheet, self._postponed = True, None, None
        else:
            self._catch_up()
            self._in_context(self._file, logs)

    def batch_ends(self) -> None:
        if self._sheet is None:
            self._in_context(self._driver.end)

    def epoch_ends(self) -> None:
        self._running, here.deaf, self._mean = False, True, (0.0, 0.0)
        if self._sheet is not None and self._sheet.batches:
            self._epoch_ended = now()  # The optimizer goes on accumulating in the next.
        else:
            self._drop()
        self._stamps.clear()
        self._driver.pause()

    def close(self, error: BaseException | None = None) -> None:
        try:
            self._catch_up()
            if error is None:
                self._drop()
            self._in_context(self._driver.close, error)
        finally:
            if self._borrowed is not None:
                self._borrowed.exclusive = False
            self._capture.fitting -= 1
            here.listener, here.deaf = self._outer

    # As a listener

    @property
    def wants_tensors(self) -> bool:
        return self._sheet is not None and bool(self._sheet.step.due)

    def expect(self, notes: Sequence[Note], looped: bool = False) -> None:
        """A model that is built by its first batch had no weights when the step began."""
        sheet = self._sheet
        if sheet is None or not sheet.step.due or sheet.batches:
            return
        if any(note.kind in (Kind.MODEL, Kind.BACKWARD, Kind.UPDATE) for note in notes):
            self._capture.weights(sheet.step, self.model.weights)

    def take(self, notes: Sequence[Note], more: bool = False) -> None:
        self._catch_up()
        if self._sheet is not None:
            self._in_context(self._sheet.take, notes)
        if self._at_once > 1 and any(note.kind is Kind.BATCH for note in notes):
            self._next_batch()

    def take_turn(self, notes: Sequence[Note]) -> None:
        self.take(notes)

    def postpone(self, packing: Packing, scalars: Sequence[Any]) -> bool:
        """A step leaves the caches cold. Reading many steps' notes together costs a fraction as much."""
        sheet = self._sheet
        if packing is not self._steady:
            self._offered = packing
            return False
        if sheet is None or sheet.batches or sheet.step.due or self._postponed or self._borrowed is not None:
            return False
        self._postponed = packing, scalars
        return True

    def _catch_up(self) -> None:
        if self._postponed is not None:
            (packing, scalars), self._postponed = self._postponed, None
            self.take(packing.unpack(scalars, tensors=False))

    def _next_batch(self) -> None:
        """Under `steps_per_execution`, Keras calls no callback between these."""
        self._left -= 1
        if self._left > 0 and self._sheet is not None and self._sheet.complete:
            self._in_context(self._file, None)
            self._batch += 1
            self._in_context(self._begin)

    def fail(self, error: BaseException) -> None:
        pass  # It reaches `close`.

    def stamp(self, code: int, start: int, end: int) -> None:
        if self._sheet is not None:
            self._sheet.step.stamp(code, start, end)
        else:
            self._stamps.append((code, start, end))

    def data_ends(self) -> None:
        pass

    def _begin(self) -> None:
        if self._sheet is not None:
            if self._epoch_ended:
                self._sheet.step.stamp(PAUSE, self._epoch_ended, now())
                self._epoch_ended = 0
            return
        self._driver.end()
        lane = self._capture.run.recorder.lane(self.mode)
        is_first, self._starts_training = self._starts_training, False
        if is_first and not (self._single and lane.upcoming):
            # No sooner: a callback may restore the optimizer as training begins.
            self._driver.resume_at(TRAIN, _restored_updates(self.model))
        if not self._running and lane.due(lane.upcoming):
            private.take_back_state(self.model)
        if (step := self._driver.begin(self.mode)) is None:
            return
        self._sheet = Sheet(self._capture, step)
        if is_first:
            self._capture.trainings.begins(step, self.model, single=self._single)
        if not step.exclusive:  # It is the user's, and PyTorch's adapter would report its loss again.
            step.exclusive, self._borrowed = True, step
        if self._stamps:
            step.start = min(step.start, self._stamps[0][1])
            for stamp in self._stamps:
                step.stamp(*stamp)
            self._stamps.clear()
        if step.due:
            self._capture.weights(step, self.model.weights)

    def _file(self, logs: Any) -> None:
        sheet = self._sheet
        if sheet is None or not (sheet.complete or self._single):
            return
        if self._left < self._at_once and self._left and not sheet.batches:
            self._drop()  # The data ran out within an execution.
            return
        self._sheet, step = None, sheet.step
        if step.due and not self._running:
            private.take_back_state(self.model)
            self._capture.weights(step, self.model.weights if self.mode != TRAIN else ())
        if self.mode == PREDICT:
            sheet.file()
            self._file_outputs(sheet, logs.get("outputs") if logs else None)
            return
        values = _numbers(logs) if isinstance(logs, Mapping) else {}
        only_numbers = isinstance(logs, dict) and len(values) == len(logs)  # Others may be too large to keep.
        reported = values.pop(LOSS, None)
        sheet.file(self._prefix + LOSS, self._own_loss(reported) if sheet.loss is None else None)
        for name, value in values.items():
            step.observe(name, value)
        if self._may_postpone and self._offered is not None:
            self._steady = self._offered if sheet.is_ordinary and only_numbers else None
        if step.due:
            named = {self._prefix + name: value for name, value in values.items()}
            named |= {"batch": self._batch} if self.mode == TRAIN and not self._single else {}
            self._capture.read(step, ((n, partial(np.array, [v]), Keys.METRICS) for n, v in named.items()))

    def _file_outputs(self, sheet: Sheet, outputs: Any) -> None:
        step, first = sheet.step, arrays.first_array(outputs)
        if BATCH_SIZE not in step.sums and first is not None and len(first.shape) and first.shape[0]:
            step.add(BATCH_SIZE, first.shape[0])
        if step.due and self._capture.wants_activations:
            named = arrays.leaves(Keys.OUTPUTS, outputs)
            self._capture.read(step, ((name, each, Keys.OUTPUTS) for name, each in named))

    def _own_loss(self, reported: float | None) -> float | None:
        """For a step that gave no notes. What Keras reports is the epoch's mean, if its tracker is in use."""
        tracker = private.loss_tracker(self.model)
        if reported is None or tracker is None or self._single:
            return reported
        private.take_back_state(self.model)
        before, count = self._mean, float(arrays.readable(tracker.count))
        self._mean = float(arrays.readable(tracker.total)), count
        return (self._mean[0] - before[0]) / (count - before[1]) if count > before[1] else reported

    def _drop(self) -> None:
        """What is open turned out to be no step."""
        if self._sheet is not None:
            self._sheet = None
            self._in_context(self._driver.end, counts=False)


def _restored_updates(model: Any) -> int:
    """Those of an earlier process. A model that has a history was trained in this one."""
    if getattr(model, "history", None) is not None:
        return 0
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    seen = arrays.readable(private.batches_seen(optimizer))
    micro_batches = getattr(optimizer, "gradient_accumulation_steps", None) or 1
    return 0 if seen is None else int(arrays.number(seen)) // micro_batches


def _file_later(sheet: Sheet, packing: Packing, scalars: Sequence[Any], logs: Mapping[str, Any]) -> None:
    sheet.take(packing.unpack(scalars, tensors=False))
    sheet.file()
    for name, value in _numbers(logs).items():
        if name != LOSS:
            sheet.step.observe(name, value)


def _numbers(logs: Mapping[str, Any]) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, logged in logs.items():
        value = private.on_host(logged)
        if isinstance(value, Mapping):
            found |= _numbers(value)
        elif isinstance(value, int | float) or getattr(value, "shape", None) == ():
            try:
                found[str(name)] = arrays.number(value)
            except (TypeError, ValueError):  # Text.
                continue
    return found
