"""One call of `fit`, `evaluate`, `predict` or `*_on_batch`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from otel_ml.adapters.driving import Driver
from otel_ml.adapters.keras import arrays, private
from otel_ml.adapters.keras.capture import Capture
from otel_ml.adapters.keras.contexts import Runner, SharedContext, in_own_context
from otel_ml.adapters.keras.digest import Digest
from otel_ml.adapters.keras.hearing import Board, Postpone, here, safely
from otel_ml.adapters.keras.notes import Kind, Note
from otel_ml.adapters.keras.packing import Packing, Unpacker
from otel_ml.adapters.keras.sheet import Sheet
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.run import MarkedStep
from otel_ml.recording.streaks import Streak
from otel_ml.telemetry.stamps import CHECKPOINT, PAUSE, now
from otel_ml.telemetry.step import BATCH_SIZE, EVAL, LOSS, PREDICT, TRAIN, Step


class Fitting:
    """Makes a step of each batch. It is this thread's listener from when it is made until `close`."""

    def __init__(
        self, capture: Capture, model: Any, mode: str, backend: str, *, single: bool, last_to_hear: bool
    ) -> None:
        """It is the `last_to_hear` if no callback runs after `batch_ends`."""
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
        # Asked now, because `fit` gives the model a new history before its first batch.
        self._trained_here = bool(getattr(getattr(model, "history", None), "history", None))
        self._at_once = 1 if single or mode == PREDICT else getattr(model, "steps_per_execution", 1)
        self._left = 0  # Of the batches in this execution.
        looped = self._at_once > 1 and backend != "torch"
        self._in_context: Runner = SharedContext() if looped else in_own_context
        self._sheet: Sheet | None = None
        self._may_postpone = self._at_once == 1 and not single and mode != PREDICT
        self._offered: Packing | None = None  # The last that was taken at once.
        self._steady: Packing | None = None  # That, once it has made an ordinary step.
        self._postponed: tuple[Unpacker, Sequence[Any]] | None = None
        self._may_streak = last_to_hear
        self._streak: Streak | None = None
        self._form: list[Any] = []  # Of its steps: their digest, and the names in their logs.
        self._awaits_batch = False  # It has begun a step that Keras has not.
        self._stamps: list[tuple[int, int, int]] = []
        self._saves: list[tuple[int, int]] = []  # Between two epochs. They are of the next step.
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
        self._batch, self._left, self._awaits_batch = batch, self._at_once, False
        if self._streak is None:
            self._in_context(self._begin)

    def batch_runs(self) -> None:
        self._running, here.deaf = True, False

    def batch_ran(self, logs: Any) -> None:
        self._running, here.deaf = False, True
        sheet, postponed = self._sheet, self._postponed
        if postponed is None or sheet is None or logs.__class__ is not dict:
            self._streak = None
            self._catch_up()
            self._in_context(self._file, logs)
            return
        (unpacker, values), self._postponed = postponed, None
        form = [unpacker, *logs]
        if self._streak is None or form != self._form:
            self._streak, self._form = self._new_streak(unpacker, logs), form
        if self._streak is not None:
            self._streak.values = (*values, *logs.values())
        else:
            sheet.step.postponed = partial(safely, _file_later, sheet, unpacker, values, logs.copy())
            sheet.step.has_values, self._sheet = True, None

    def batch_ends(self) -> None:
        """In a streak the next step begins at once, with this one's sheet, which is still blank."""
        if self._streak is not None:
            if self._streak.turn():
                self._awaits_batch = True
                return
            self._streak = self._sheet = None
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
        self._capture.run.settle_loop()  # PyTorch's adapter has seen the loader run out.

    def close(self, error: BaseException | None = None) -> None:
        try:
            self._catch_up()
            if error is None or self._awaits_batch:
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

    def postponer(self, packing: Packing) -> Postpone | None:
        """A step leaves the caches cold. Reading many steps' notes together costs a fraction as much."""
        sheet = self._sheet
        if packing is not self._steady:
            self._offered = packing
            return None
        if sheet is None or sheet.batches or sheet.step.due or self._postponed or self._borrowed is not None:
            return None
        return self._postpone

    def _postpone(self, unpacker: Unpacker, scalars: Sequence[Any]) -> None:
        self._postponed = unpacker, scalars

    def _new_streak(self, unpacker: Unpacker, logs: Mapping[str, Any]) -> Streak | None:
        if self._streak is not None or not self._may_streak or not isinstance(unpacker, Digest):
            return None
        if not all(map(private.is_eager_number, logs.values())):
            return None
        read = partial(_read_streak, self._capture, self.mode, unpacker, list(logs))
        return self._driver.streak(read, 1 + len(logs))

    def _catch_up(self) -> None:
        if self._postponed is not None:
            (unpacker, scalars), self._postponed = self._postponed, None
            self.take(unpacker.unpack(scalars, tensors=False))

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

    def inferred(self, start: int, end: int, size: int | None) -> None:
        pass

    def saved(self, start: int, end: int) -> None:
        if self._driver.step is not None:
            self._driver.step.stamp(CHECKPOINT, start, end)
        elif self.mode == TRAIN:
            self._saves.append((start, end))

    def _begin(self) -> None:
        if self._sheet is not None:
            if self._epoch_ended:
                self._sheet.step.stamp(PAUSE, self._epoch_ended, now())
                self._epoch_ended = 0
            return
        self._driver.end()
        lane = self._capture.run.recorder.lane(self.mode)
        is_first, self._starts_training = self._starts_training, False
        if is_first and not self._trained_here and not (self._single and lane.upcoming):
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
        self._sheet.take_checkpoints(self._saves)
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
            self._steady = (
                self._offered if sheet.is_ordinary and only_numbers and BATCH_SIZE not in logs else None
            )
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
        """For a step that gave no notes. What Keras reports is the epoch's mean, if a tracker is in use."""
        if reported is None or self._single:
            return reported
        private.take_back_state(self.model)
        if (tracker := _tracker_of(self.model, reported)) is None:
            return reported
        before, count = self._mean, float(arrays.readable(tracker.count))
        self._mean = float(arrays.readable(tracker.total)), count
        return (self._mean[0] - before[0]) / (count - before[1]) if count > before[1] else reported

    def _drop(self) -> None:
        """What is open turned out to be no step."""
        if self._sheet is not None:
            self._sheet = self._streak = None
            self._in_context(self._driver.end, counts=False)


def _restored_updates(model: Any) -> int:
    """Those of an earlier process."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    seen = arrays.readable(private.batches_seen(optimizer))
    micro_batches = getattr(optimizer, "gradient_accumulation_steps", None) or 1
    return 0 if seen is None else int(arrays.number(seen)) // micro_batches


def _tracker_of(model: Any, reported: float) -> Any:
    """The running mean that has this value: Keras's own, or the model's under whatever name."""
    for metric in (private.loss_tracker(model), *model.metrics):
        total, count = (arrays.readable(getattr(metric, name, None)) for name in ("total", "count"))
        if (
            getattr(total, "shape", None) == ()
            and count
            and math.isclose(total / count, reported, rel_tol=1e-6)
        ):
            return metric
    return None


def _file_later(sheet: Sheet, unpacker: Unpacker, scalars: Sequence[Any], logs: Mapping[str, Any]) -> None:
    sheet.take(unpacker.unpack(scalars, tensors=False))
    sheet.file()
    for name, value in _numbers(logs, but=LOSS).items():
        sheet.step.observe(name, value)


def _read_streak(
    capture: Capture,
    mode: str,
    digest: Digest,
    logged: list[str],
    steps: Sequence[int],
    columns: list[list[Any]],
) -> dict[str, list[float]]:
    """The first column has the digests' vectors, and the others what was `logged`."""
    vectors = np.array(list(map(private.on_host, columns[0])))
    for row in np.flatnonzero(~np.isfinite(vectors).all(axis=1)).tolist():
        step = Step(0)
        step.mode, step.number = mode, steps[row]
        sheet = Sheet(capture, step)
        sheet.take(digest.unpack([vectors[row]]))
        sheet.file()
        for kind, data in step.notes:
            capture.run.recorder.note(kind, data, mode, step.number)
    found = {
        str(name): list(map(float, map(private.on_host, column)))
        for name, column in zip(logged, columns[1:], strict=True)
        if name != LOSS
    }
    return found | dict(zip(digest.names, vectors.T[: len(digest.names)].tolist(), strict=True))


def _numbers(logs: Mapping[str, Any], but: str | None = None) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, logged in logs.items():
        if name == but:
            continue
        value = private.on_host(logged)
        if isinstance(value, Mapping):
            found |= _numbers(value, but)
        elif isinstance(value, int | float) or getattr(value, "shape", None) == ():
            try:
                found[str(name)] = arrays.number(value)
            except (TypeError, ValueError):  # Text.
                continue
    return found
