"""Add up one step's notes, over its replicas and micro-batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from otel_ml.adapters.evidence import charged
from otel_ml.adapters.keras import arrays, evidence
from otel_ml.adapters.keras.capture import Capture
from otel_ml.adapters.keras.notes import Activation, Kind, Note
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.telemetry.stamps import CHECKPOINT, PAUSE
from otel_ml.telemetry.step import BATCH_SIZE, LEARNING_RATE, LOSS, TRAIN, Step


class _Sum:
    """Of one variable's gradients. A lone one is not touched unless a collection wants it."""

    def __init__(self, variable: Any, first: Any) -> None:
        self.variable, self.count, self._total = variable, 1, first

    def add(self, gradient: Any) -> None:
        self.count += 1
        missing = gradient is None or self._total is None
        self._total = None if missing else self._array(self._total) + self._array(gradient)

    @property
    def whole(self) -> bool:
        return self._total is not None

    def divided(self, by: float) -> Any:
        total = self._array(self._total)
        return total if by == 1 else total / by

    def _array(self, gradient: Any) -> Any:
        return arrays.dense_or_sparse(gradient, tuple(self.variable.shape))


class Sheet:
    def __init__(self, capture: Capture, step: Step) -> None:
        self._capture, self.step = capture, step
        self.batches = 0
        self.optimizers: list[Any] = []
        self.complete = True  # False while an optimizer accumulates.
        self._micro_batches = 1
        self._has_summaries = False
        self._samples = self._trained_samples = 0.0
        self._calls: list[tuple[Any, float]] = []  # Models and batch sizes, since the last backward pass.
        self._first_trained: int | None = None
        self._tracked: list[tuple[float, float]] = []
        self._criteria: list[float] = []
        self._targets: dict[int, tuple[Any, int]] = {}  # Each with one of its variables.
        self._scales: dict[int, float] = {}
        self._from_tape: dict[int, _Sum] = {}
        self._applied: dict[int, _Sum] = {}
        self._sums: list[Note] = []
        self._activations: list[tuple[Activation, Any]] = []

    def take(self, notes: Iterable[Note]) -> None:
        step, number = self.step, arrays.number
        for note in notes:
            kind, about, scalars, tensors = note
            value = scalars[0] if scalars else None
            if kind is Kind.UPDATE:
                self._update(note)
            elif kind is Kind.BACKWARD:
                if value is not None:  # A persistent tape may be asked about one target twice.
                    self._targets[id(value)] = value, id(about[0]())
                self._count_samples(id(about[0]()))
                self._gradients(self._from_tape, note)
            elif kind is Kind.BATCH:
                self.batches += 1
                self._samples += 0 if value is None else number(value)
            elif kind is Kind.TENSOR:
                if step.due and tensors:
                    self._capture.read(step, [(about[0], tensors[0], about[1])])
            elif kind is Kind.WEIGHTS:
                if step.due and tensors:
                    self._capture.weights(step, [each() for each in about], tensors)
            elif kind is Kind.UNITS:
                if step.due and tensors:
                    self._activations.append((about, tensors[0]))
            elif value is None:
                continue
            elif kind is Kind.GRADIENT_SUMS or kind is Kind.VALUE_SUMS:
                self._sums.append(note)
            elif kind is Kind.TRACKED:
                self._tracked.append((number(value), number(scalars[1])))
            elif kind is Kind.MODEL:
                self._calls.append((about(), number(value)))
            elif kind is Kind.CRITERION:
                self._criteria.append(value)
            elif kind is Kind.SUMMARY:
                self._has_summaries = True
                if number(scalars[1]):
                    self._capture.summary(about, number(value))

    def take_checkpoints(self, saves: list[tuple[int, int]]) -> None:
        """Empties the list. The step reaches back to those before it, without the time in between."""
        while saves:
            (start, end), step = saves.pop(), self.step
            step.stamp(CHECKPOINT, start, end)
            if end < step.start:
                step.stamp(PAUSE, end, step.start)
            step.start = min(step.start, start)

    @property
    def is_ordinary(self) -> bool:
        """One batch with a loss of its own, whose notes would have told the same if read later."""
        return self.batches == self._micro_batches == 1 and bool(self._tracked) and not self._has_summaries

    @property
    def loss(self) -> float | None:
        if len(self._tracked) == 1:
            return self._tracked[0][0]
        if weight := sum(weight for _, weight in self._tracked):
            return sum(value * weight for value, weight in self._tracked) / weight
        if self._targets:
            unscaled = (
                arrays.number(value) / self._scales.get(key, 1) for value, key in self._targets.values()
            )
            return sum(unscaled) / self._micro_batches
        return sum(map(arrays.number, self._criteria)) if self._criteria else None

    def file(self, loss_name: str = LOSS, loss: float | None = None) -> None:
        """`loss` stands in if the notes had none."""
        step, own = self.step, self.loss
        if (loss := loss if own is None else own) is not None:
            step.add(LOSS, loss)
            if step.due:
                self._capture.prepare()
                step.add_criterion(loss_name, loss)
        called = sum(size for model, size in self._calls if model is self._calls[0][0])
        if samples := self._samples or self._trained_samples or called:
            step.add(BATCH_SIZE, samples)
        if step.due:
            self._file_gradients()
            for optimizer in self.optimizers:
                self._capture.optimizer_state(step, optimizer)
        if step.mode == TRAIN:
            self._capture.origins.examine(step, loss, self._sums, self.optimizers)
            if len(self.optimizers) > 1 and len(self._targets) > 1:
                self._capture.trainings.takes_its_turn(step, self.optimizers[-1])
        if step.due and evidence.is_due(step):
            with charged(self._capture.run.recorder):
                evidence.note_units(step, self._activations)
                self._capture.movements.step_ends(step, self._trained())

    def _trained(self) -> Iterator[tuple[str, Any, Any, bool]]:
        """Where an optimizer has acted: weights that are updated by hand may not have been yet."""
        capture = self._capture
        for key, total in (self._applied | self._from_tape).items() if self._applied else ():
            name, _ = capture.names.weight(total.variable, in_fit=capture.fitting > 0)
            yield name, total.variable, total.divided(1) if total.whole else None, key in self._applied

    def _count_samples(self, variable: int) -> None:
        """Once for each micro-batch and replica, however many models see them."""
        self._first_trained = self._first_trained or variable
        if self._calls and variable == self._first_trained:
            self._trained_samples += self._calls[0][1]
        self._calls.clear()

    def _update(self, note: Note) -> None:
        optimizer, (rate, scale, complete) = note.about.optimizer(), note.scalars or (None,) * 3
        if optimizer is not None and optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            self._capture.describe(optimizer)
        if rate is not None:
            self.step.observe(LEARNING_RATE, arrays.number(rate))
        if scale is not None:
            self.step.scaled = hasattr(optimizer, "inner_optimizer")
            self._scales.update(dict.fromkeys((id(each()) for each in note.variables), arrays.number(scale)))
        self._micro_batches = note.about.micro_batches
        self.complete = complete is None or bool(arrays.number(complete))
        self._gradients(self._applied, note)

    def _gradients(self, sums: dict[int, _Sum], note: Note) -> None:
        if not self.step.due:
            return
        for reference, gradient in zip(
            note.variables, note.tensors or [None] * len(note.variables), strict=True
        ):
            if (variable := reference()) is None:
                continue
            if id(variable) in sums:
                sums[id(variable)].add(gradient)
            else:
                sums[id(variable)] = _Sum(variable, gradient)

    def _file_gradients(self) -> None:
        """The tape's come before any clipping. But where the program combined several, its result counts."""
        named = []
        for key, applied in (self._applied or self._from_tape).items():
            taped = self._from_tape.get(key)
            total = taped if taped is not None and taped.whole and taped.count == applied.count else applied
            if total.whole:
                divided = partial(total.divided, self._scales.get(key, 1) * self._micro_batches)
                named.append((self._capture.names.gradient(total.variable), divided, Keys.GRADIENTS))
        self._capture.read(self.step, named, settled=False)
        if self.step.scaled:
            self._drop_overflow([name for name, _, _ in named])

    def _drop_overflow(self, names: list[str]) -> None:
        """A loss scaler throws such gradients away. They are routine, and tell nothing."""
        readings = self.step.readings
        summaries = [readings[name].summary for name in names if name in readings]
        if any(each is not None and each.nan_count + each.inf_count for each in summaries):
            self.step.skipped = True
            self.step.readings = {name: each for name, each in readings.items() if name not in names}
