"""Find the steps of one thread's `GradientTape` loop."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from otel_ml.adapters.driving import Driver
from otel_ml.adapters.keras import arrays
from otel_ml.adapters.keras.capture import Capture
from otel_ml.adapters.keras.contexts import Runner, SharedContext, in_own_context
from otel_ml.adapters.keras.hearing import Board
from otel_ml.adapters.keras.notes import Kind, Note, Variables
from otel_ml.adapters.keras.packing import Packing
from otel_ml.adapters.keras.sheet import Sheet
from otel_ml.adapters.tensorflow.inference import Inference
from otel_ml.adapters.tensorflow.turns import Turns
from otel_ml.recording.run import MarkedStep
from otel_ml.telemetry.stamps import DATA, PAUSE, now
from otel_ml.telemetry.step import EVAL, TRAIN

MAX_PENDING = 4096
_PROBED = 8  # Of the smallest variables.
_TRAINING = (Kind.BACKWARD, Kind.UPDATE)


class TapeLoop:
    """A step ends with its update. Notes wait in `_pending` until it is known which step they are of."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._run = capture, capture.run
        self.tapes = 0  # How many are recording.
        self._driver: Driver | None = None
        self._in_context: Runner = in_own_context
        self._sheet: Sheet | None = None
        self._pending: list[Note] = []
        self._called: Sequence[Note] = ()  # Those of the last model call outside a tape.
        self._stamps: list[tuple[int, int, int]] = []
        self._updated_at = 0  # If the open step has had an update, and waits for another optimizer's.
        self._last: MarkedStep | None = None  # While the loop goes on without a break.
        self._paused_at = 0  # If the last step waited in vain for another optimizer: since when.
        self._trained = False
        self._turns, self._inference = Turns(), Inference(capture, self._stamp)
        self._saves: list[tuple[int, int]] = []  # Checkpoints, which are of the next train step.
        self._driven: dict[int, tuple[weakref.ref[Any], bool]] = {}  # Whether an optimizer moves a variable.
        self._probe: tuple[list[Any], list[int]] | None = None  # Some for which that is not known yet.
        self._variables: Sequence[weakref.ref[Any]] = ()  # Those that are being trained.
        self._looped = False

    def tape_opens(self) -> None:
        if not self.tapes and not any(note.kind is Kind.BACKWARD for note in self._pending):
            self._pending.clear()  # Models that were called outside any tape.
        if not self.tapes:
            self._settle_probe()
            if self._trained:
                self._begin(TRAIN)
        self.tapes += 1

    def tape_was_no_training(self) -> None:
        """Its gradient was with respect to something else, as for a saliency map."""
        if not self.tapes and not self._updated_at and not self._has(Kind.BACKWARD):
            self._end(counts=False)
            self._stamps.clear()

    def close(self) -> None:
        self._settle_probe()
        if self._updated_at:
            self._end_at_update()
        self._end(counts=False)
        self._inference.flush()
        self._pending.clear()
        self._stamps.clear()
        self._last = None

    # As a listener

    @property
    def wants_tensors(self) -> bool:
        step = self._sheet.step if self._sheet is not None else self._run.current()
        return step is None or bool(step.due or self._updated_at)

    def expect(self, notes: Sequence[Note], looped: bool = False) -> None:
        training = [note for note in notes if note.kind in _TRAINING]
        if not training:
            if self._is_evaluation(notes) and notes[0].kind is not Kind.CRITERION:
                self._inference.flush()
                self._begin_evaluation()
            return
        self._settle_probe()
        waiting = self._sheet if self._updated_at else None
        if waiting is not None and self._turns.is_next_step(waiting.optimizers, [*self._pending, *notes]):
            self._end_at_update()
        if any(note.kind is Kind.MODEL for note in notes) and not self._has(Kind.BACKWARD):
            self._pending.clear()  # Models that were called outside this function.
        if looped and self._sheet is None:
            self._in_context = SharedContext()
        self._looped = False
        self._begin(TRAIN)
        self._variables = [each for note in training for each in note.variables]
        self._read_weights()
        if (
            not any(note.kind is Kind.UPDATE for note in training)
            and self._is_driven(training[-1].variables) is None
        ):
            smallest = sorted((each() for each in training[-1].variables), key=arrays.size)[:_PROBED]
            self._probe = smallest, _fingerprint(smallest)

    def take(self, notes: Sequence[Note], more: bool = False) -> None:
        kinds, self._called = {note.kind for note in notes}, ()
        if kinds == {Kind.METRIC}:
            self._inference.scored(notes)
            return
        if Kind.SUMMARY in kinds and self._sheet is None:
            for note in notes:
                if note.kind is Kind.SUMMARY and note.scalars and arrays.number(note.scalars[1]):
                    self._capture.summary(note.about, arrays.number(note.scalars[0]))
            notes = [note for note in notes if note.kind is not Kind.SUMMARY]
        elif kinds == {Kind.SUMMARY} and self._sheet is not None:
            self._in_context(self._sheet.take, notes)
            return
        if Kind.BACKWARD in kinds:
            self._forget_tensors()
        self._pending += notes
        del self._pending[:-MAX_PENDING]
        if not kinds.isdisjoint(_TRAINING):
            self._inference.training_follows(_batch_sizes(self._pending))
        if more:
            return
        if self._looped:  # The step that was begun for one more turn had none.
            self._looped = False
            self._end(counts=False)
        elif self._has(Kind.UPDATE):
            self._updated()
        elif Kind.BACKWARD in kinds:
            self._backward_done()
        elif Kind.CRITERION in kinds and self._is_evaluation(self._pending):
            self._inference.give_up_latest()
            self._begin_evaluation()
            self._finish()
        elif Kind.MODEL in kinds and not self.tapes:
            self._model_called()
            self._called = notes
        elif Kind.CRITERION in kinds and not self.tapes:
            self._inference.scored(notes)

    def inferred(self, start: int, end: int, size: int | None) -> None:
        called, self._called = self._called, ()
        step = self._run.current()
        is_free = step is None or (self._driver is not None and step is self._driver.step)
        if called and is_free and not self._has(Kind.BACKWARD):
            layers = [note for note in self._pending if note.kind is Kind.TENSOR]
            self._inference.called([*layers, *called], start, end, size)
            if any(note.kind in (Kind.METRIC, Kind.CRITERION) for note in called):
                self._inference.scored(called)

    def saved(self, start: int, end: int) -> None:
        if self._trained or self._updated_at:
            self._saves.append((start, end))
            del self._saves[:-MAX_PENDING]

    def postponer(self, packing: Packing) -> None:
        return None  # The notes say where its steps end.

    def take_turn(self, notes: Sequence[Note]) -> None:
        self._in_context(self._turn, notes)

    def _turn(self, notes: Sequence[Note]) -> None:
        in_context = self._in_context
        self.take(notes, more=True)
        by_hand = self._has(Kind.BACKWARD) and not any(Board.optimizers)
        if self._has(Kind.UPDATE) or by_hand:
            self._probe = None
            self._finish()
            self._in_context = in_context
            self._begin(TRAIN)
            self._read_weights()
            self._looped = True

    def fail(self, error: BaseException) -> None:
        if isinstance(error, tf.errors.OutOfRangeError | StopIteration):  # The step found no batch.
            self.close()
            return
        self._pending.clear()
        self._probe = None
        self._end(error)
        self._last = None

    def stamp(self, code: int, start: int, end: int) -> None:
        if code == DATA:
            self._inference.fetched(start, end)
            if not self._trained:
                self._stamps.clear()  # Until there is training, only the last batch can be of a step.
        self._stamp(code, start, end)

    def data_ends(self) -> None:
        if self._updated_at and not self._has(Kind.BACKWARD):
            self._end_at_update()
        self._inference.flush()
        if self._sheet is None:
            self._last = None
            self._stamps.clear()

    # Deciding

    def _has(self, kind: Kind) -> bool:
        return any(note.kind is kind for note in self._pending)

    def _is_evaluation(self, notes: Sequence[Note]) -> bool:
        """A model is scored, outside any tape and any train step."""
        kinds = {note.kind for note in notes}
        if self.tapes or Kind.BACKWARD in kinds or not {Kind.MODEL, Kind.CRITERION} <= kinds:
            return False
        marked = self._run.current()
        return self._trained or bool(self._updated_at) or (marked is not None and marked.mode != TRAIN)

    def _begin_evaluation(self) -> None:
        if self._sheet is not None and self._sheet.step.mode == TRAIN and not self._is_marked:
            pending, stamps = self._pending, self._stamps
            self._pending, self._stamps = [], []
            self.close()
            self._pending, self._stamps = pending, stamps
        self._begin(EVAL)

    def _model_called(self) -> None:
        """Outside any tape, and not scored so far."""
        marked = self._run.current()
        if self._sheet is None and marked is not None and marked.mode != TRAIN:
            self._begin(marked.mode)
            self._finish()
        elif not self._has(Kind.BACKWARD):
            calls = [index for index, note in enumerate(self._pending) if note.kind is Kind.MODEL]
            if len(calls) > 1:  # Only the last call may yet be scored.
                del self._pending[: calls[-2] + 1]

    def _updated(self) -> None:
        updates = [note for note in self._pending if note.kind is Kind.UPDATE]
        resumed = True  # These variables have been trained before.
        for note in updates:
            if note.variables and not self._is_driven(note.variables):
                resumed = False
                self._driven.update({id(each()): (each, True) for each in note.variables})
        self._probe, notes = None, self._pending
        self._flush()
        if (sheet := self._sheet) is None:
            return
        if sheet.optimizers:
            self._capture.trainings.tape_step(sheet.step, sheet.optimizers[0], resumed=resumed)
        if not (sheet.complete or self._is_marked):
            return
        if self._is_marked or self._turns.is_complete(sheet.optimizers, notes):
            self._finish()
        else:
            self._updated_at = now()

    def _backward_done(self) -> None:
        last = next(note for note in reversed(self._pending) if note.kind is Kind.BACKWARD)
        driven = self._is_driven(last.variables)
        if driven is False:
            self._finish()
        elif self._is_marked and not any(map(_scales, Board.optimizers)):
            # The user's step may end before any update, so its loss cannot wait.
            kept = [note._replace(scalars=()) for note in self._pending if note.kind is Kind.BACKWARD]
            self._finish()
            self._pending = kept

    def _settle_probe(self) -> None:
        """Weights that moved though no optimizer was seen are updated by hand, once a backward pass."""
        if self._probe is None or _fingerprint(self._probe[0]) == self._probe[1]:
            return
        self._probe = None
        for note in self._pending:
            self._driven.update({id(each()): (each, False) for each in note.variables})
        later = [each for each in self._stamps if each[0] == DATA and each is self._stamps[-1]]
        del self._stamps[len(self._stamps) - len(later) :]
        self._finish()
        self._stamps += later

    def _is_driven(self, variables: Variables) -> bool | None:
        reference, driven = self._driven.get(id(variables[0]()), (None, None))
        return driven if reference is not None and reference() is variables[0]() else None

    def _forget_tensors(self) -> None:
        """Under accumulation only the sum is of use, and the optimizer is given that."""
        if not self._updated_at and len(Board.optimizers) < 2:
            backward = Kind.BACKWARD
            self._pending = [n._replace(tensors=()) if n.kind is backward else n for n in self._pending]

    # Steps

    @property
    def _is_marked(self) -> bool:
        return self._sheet is not None and self._driver is None

    def _begin(self, mode: str) -> None:
        if self._sheet is not None and not self._sheet.step.end:
            return
        self._sheet = None
        if self._driver is not None:
            self._end(counts=False)
        self._capture.prepare()
        recorder, step = self._run.recorder, self._run.current()
        if step is None or (step.mode != mode and mode == TRAIN):
            if recorder.lane(mode).by_user:
                return
            last = self._last if self._last is recorder.last else None
            self._driver = self._in_context(Driver, self._run, profiler="tensorflow")
            if (step := self._in_context(self._driver.begin, mode)) is None:
                return
            if last is not None and mode in (last.mode, EVAL):
                step.start = self._paused_at or last.end
            elif self._stamps:
                step.start = min(
                    step.start, max(self._stamps[0][1], recorder.last.end if recorder.last else 0)
                )
        elif step.mode != mode and step.mode == TRAIN:
            return
        self._sheet = Sheet(self._capture, step)

    def _stamp(self, code: int, start: int, end: int) -> None:
        self._stamps.append((code, start, end))
        del self._stamps[:-MAX_PENDING]

    def _read_weights(self) -> None:
        if self._sheet is not None and self._sheet.step.due:
            self._capture.weights(self._sheet.step, [each() for each in self._variables])

    def _flush(self) -> None:
        pending, stamps, self._pending, self._stamps = self._pending, self._stamps, [], []
        if (sheet := self._sheet) is not None:
            self._in_context(sheet.take, pending)
            for code, start, end in stamps:
                if start >= sheet.step.start:
                    sheet.step.stamp(code, start, end)
            if self._saves and pending and sheet.step.mode == TRAIN:
                sheet.take_checkpoints(self._saves)

    def _finish(self) -> None:
        self._flush()
        if (sheet := self._sheet) is not None:
            self._paused_at = 0
            self._trained |= sheet.step.mode == TRAIN
            sheet.file()
            self._last = sheet.step if isinstance(sheet.step, MarkedStep) else None
        self._end()

    def _end_at_update(self) -> None:
        """What came since is of the next step."""
        pending, stamps, self._pending, self._stamps = self._pending, self._stamps, [], []
        if self._sheet is not None:
            self._sheet.step.stamp(PAUSE, self._updated_at, now())
        paused_at = self._updated_at
        self._finish()
        self._paused_at = paused_at
        self._pending, self._stamps = pending, stamps

    def _end(self, error: BaseException | None = None, *, counts: bool = True) -> None:
        driver, self._driver, self._sheet, self._updated_at = self._driver, None, None, 0
        if driver is not None:
            self._in_context(driver.end, error, counts=counts)
            self._in_context(driver.close)
        self._in_context = in_own_context


def _batch_sizes(notes: Sequence[Note]) -> set[float]:
    sizes = (note.scalars[0] for note in notes if note.kind is Kind.MODEL and note.scalars)
    return {arrays.number(size) for size in sizes if size is not None}


def _scales(optimizer: Any) -> bool:
    return hasattr(optimizer, "inner_optimizer") or getattr(optimizer, "loss_scale_factor", None) is not None


def _fingerprint(variables: Sequence[Any]) -> list[int]:
    return [zlib.crc32(arrays.readable(each).tobytes()) for each in variables]
