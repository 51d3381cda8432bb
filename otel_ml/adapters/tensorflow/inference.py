"""Calls of a Keras model outside any tape and any loop of Keras's: each batch is an eval or predict step."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from otel_ml.adapters.keras.capture import Capture
from otel_ml.adapters.keras.hearing import Board
from otel_ml.adapters.keras.notes import Kind, Note
from otel_ml.adapters.keras.sheet import Sheet
from otel_ml.recording import components
from otel_ml.recording.components.steps import adopt
from otel_ml.telemetry.stamps import DATA, FORWARD, PAUSE, now
from otel_ml.telemetry.step import BATCH_SIZE, EVAL, PREDICT, Step

_MAX_HELD = 8
_MOST_FOR_A_TARGET = 2  # Calls of one model. More in a row are a loop of their own.

_with_weights: weakref.WeakSet[Any] = weakref.WeakSet()


class _Batch(Step):
    """What one or more models did with it."""

    def __init__(self, fetch: tuple[int, int] | None, start: int, size: int | None) -> None:
        super().__init__(start if fetch is None else fetch[0])
        self.size, self.fetched, self.scored = size, fetch is not None, False
        self.models: list[weakref.ref[Any]] = []
        self.calls: list[tuple[int, int]] = []
        self.heard: list[Note] = []


class Inference:
    """One thread's. Beside training a call is held for a while: it may be a teacher's, and so no step."""

    def __init__(self, capture: Capture, stamp: Callable[[int, int, int], None]) -> None:
        """`stamp` is for the train step that is open, or comes next."""
        self._capture, self._recorder, self._stamp = capture, capture.run.recorder, stamp
        self._held: list[_Batch] = []
        self._fetch: tuple[int, int] | None = None  # Of a batch that nothing has used yet.
        self._amid_training = False

    def fetched(self, start: int, end: int) -> None:
        self.flush()
        self._fetch = start, end

    def called(self, notes: Sequence[Note], start: int, end: int, size: int | None) -> None:
        models = [note.about for note in notes if note.kind is Kind.MODEL and _has_weights(note.about())]
        if not models:
            return
        batch = self._held[-1] if self._held else None
        if batch is None or batch.scored or batch.size != size or any(map(batch.models.__contains__, models)):
            self._held.append(batch := self._new_batch(start, size))
        batch.models += models
        batch.heard += (note for note in notes if note.kind is Kind.TENSOR)
        batch.calls.append((start, end))
        batch.end = end
        if not (self._amid_training or batch.fetched or _training_may_follow(models[0]())):
            self.flush()
        elif len(self._held) > _MAX_HELD:
            self._finish(self._held[:1], reads_weights=True)

    def scored(self, notes: Sequence[Note]) -> None:
        """A metric or a loss was given the latest outputs."""
        if self._held:
            batch = self._held[-1]
            batch.scored, batch.end = True, now()
            batch.heard += (note for note in notes if note.kind is Kind.CRITERION)

    def give_up_latest(self) -> None:
        """It is the forward pass of an eval step that is just beginning."""
        latest, self._held = self._held[-1:], self._held[:-1]
        self.flush()
        self._hand_over(latest)

    def training_follows(self, sizes: Collection[float]) -> None:
        """On batches of these sizes. The last calls may have made its targets, or half of its batch."""
        self._amid_training, held, first = True, self._held, len(self._held)
        while first and _may_feed(held[first - 1], held, sizes):
            first -= 1
        self._finish(held[:first], reads_weights=False)  # They may have been updated since.
        self._hand_over(self._held)
        self._held, self._fetch = [], None

    def flush(self) -> None:
        self._finish(self._held, reads_weights=True)
        self._fetch = None

    def _new_batch(self, start: int, size: int | None) -> _Batch:
        batch = _Batch(self._fetch, start, size)
        if self._fetch is not None:
            batch.stamp(DATA, *self._fetch)
            self._fetch = None
        self._capture.prepare()
        recorder = self._recorder
        if recorder.last is None:
            recorder.look_for_providers()
        if recorder.nesting is not None:
            batch.caller = recorder.nesting.calling_span()
        if (call := components.current()) is not None:
            adopt(batch)
            batch.scored = call.series.mode == EVAL
        return batch

    def _hand_over(self, batches: Sequence[_Batch]) -> None:
        for batch in batches:
            for start, end in batch.calls:
                self._stamp(FORWARD, start, end)

    def _finish(self, oldest: Sequence[_Batch], *, reads_weights: bool) -> None:
        if not oldest:
            return
        self._held = self._held[len(oldest) :]
        if self._amid_training:
            self._stamp(PAUSE, oldest[0].start, oldest[-1].end)
        for batch in oldest:
            lane = self._recorder.lane(
                EVAL if batch.scored or (batch.fetched and self._amid_training) else PREDICT
            )
            if lane.by_user:
                continue
            if lane.number(batch) and reads_weights:
                for model in filter(None, (each() for each in batch.models)):
                    self._capture.weights(batch, model.weights)
            for start, end in batch.calls:
                batch.stamp(FORWARD, start, end)
            if batch.size:
                batch.add(BATCH_SIZE, batch.size)
            sheet = Sheet(self._capture, batch)
            sheet.take(batch.heard)
            sheet.file()
            batch.heard = []
            self._recorder.finish(batch)


def _has_weights(model: Any) -> bool:
    """One without any only prepares the data."""
    if model is not None and model not in _with_weights and model.weights:
        _with_weights.add(model)
    return model in _with_weights


def _training_may_follow(model: Any) -> bool:
    """Before any has been seen. A model that was loaded to serve brings its own optimizer along."""
    if threading.current_thread() is not threading.main_thread() or components.current() is not None:
        return False
    return any(each is not getattr(model, "optimizer", None) for each in Board.optimizers)


def _may_feed(batch: _Batch, held: Sequence[_Batch], sizes: Collection[float]) -> bool:
    alike = sum(each.models == batch.models and each.size == batch.size for each in held)
    fits = not sizes or batch.size is None or batch.size in sizes or 2 * batch.size in sizes
    return fits and not batch.scored and alike <= _MOST_FOR_A_TARGET
