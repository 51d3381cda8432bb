"""One `train` or `cv`, with a step for each round."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from otel_ml.adapters.driving import Driver
from otel_ml.adapters.evidence import charged
from otel_ml.adapters.xgboost import metrics, private
from otel_ml.adapters.xgboost.capture import capture
from otel_ml.adapters.xgboost.inspection import Inspection, Subject
from otel_ml.recording.lane import RUN
from otel_ml.recording.run import Run
from otel_ml.recording.streaks import Streak
from otel_ml.store.notes import IMPORTANCE, TRAINING
from otel_ml.telemetry.step import BATCH_SIZE, LOSS, TRAIN, Step


class Training:
    """A round lasts until the next begins, so that it includes the callbacks that follow ours."""

    def __init__(self, run: Run, model: Any, call: private.Call, first: int) -> None:
        self._run, self._call = run, call
        self._model = weakref.ref(model)
        self._rows = None if call.data is None else call.data.num_row()
        names = [name for data, name in call.evals if data is call.data]
        self._training_set = "train" if private.folds(model) else next(iter(names), None)
        self._history: metrics.History = {}
        self._rounds = first  # That the model has had, not counting one that is under way.
        self._under_way = False
        self._noted = first  # The rounds that it had when its features' importance was last noted.
        # Inside a step of the user's, all the rounds are one step, and only the last is recorded.
        self._outer = step if (step := run.current()) is not None and step.mode == TRAIN else None
        self._outer_waits = False
        self._names: tuple[str, ...] | None = None  # Of the scores that were last recorded.
        self._streak: Streak | None = None
        self._driver = Driver(run, exclusive=True)
        if self._outer is None:
            self._driver.resume_at(TRAIN, first)
        # A callback is not told when an exception ends the training.
        self._when_dropped = weakref.finalize(model, self.abandon)
        self._when_dropped.atexit = False
        self.closed = False

    def is_of(self, model: Any) -> bool:
        own = self._model()
        return model is own or any(model is booster for booster, _ in private.folds(own) or ())

    def goes_on(self, model: Any) -> bool:
        """Begins the next round, if it is of this model and as ordinary as the last."""
        streak = self._streak
        if streak is None or model is not self._model() or not streak.turn():
            return False
        self._under_way = True
        return True

    def takes_scores(self, model: Any) -> bool:
        """Likewise, for a round that has been evaluated."""
        streak = self._streak
        if streak is None or model is not self._model() or streak.step.due:
            return False
        scores = [values[-1] for of_data in self._history.values() for values in of_data.values()]
        if len(scores) != streak.width:
            return False
        streak.values, self._under_way, self._rounds = scores, False, self._rounds + 1
        return True

    def round_begins(self, history: metrics.History) -> None:
        self._history, self._under_way, self._streak = history, True, None
        self._driver.begin(TRAIN)
        if self._names is not None and self._outer is None:
            read = partial(_scalars, self._names, self._training_set, self._rows)
            self._streak = self._driver.streak(read, len(self._names))

    def round_is_evaluated(self) -> None:
        self._under_way, self._rounds = False, self._rounds + 1
        if self._outer is not None:
            self._outer_waits = True
        elif self._driver.step is not None:
            self._record(self._driver.step)

    def finish(self) -> None:
        try:
            # A callback before ours has stopped it: after the last round, or before another.
            model = self._model()
            if self._under_way and model is not None and model.num_boosted_rounds() > self._rounds:
                self.round_is_evaluated()
            if self._outer is not None and self._outer_waits:
                self._record(self._outer)
            if (last := self._outer or self._driver.step) is not None and not self._under_way:
                self._note_importance(last)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """A round that was not seen to happen is no step."""
        try:
            self._driver.end(counts=not self._under_way)
        finally:
            self.close()

    def close(self, error: BaseException | None = None) -> None:
        self.closed, self._call, self._history, self._streak = True, private.Call(), {}, None
        self._when_dropped.detach()
        self._driver.close(error)

    def _record(self, step: Step) -> None:
        if step.end:
            return  # The run has ended under it.
        if self._rounds == 1 and step.number and self._outer is None:
            step.note(TRAINING, resumed=False)
        scores = metrics.latest(self._history)
        self._names, columns = tuple(scores), [[score] for score in scores.values()]
        for name, (value,) in _scalars(self._names, self._training_set, self._rows, [0], columns).items():
            step.observe(name, value)
        if step.due:
            capture(self._run.recorder, step, scores, self._inspection())
            if RUN in step.due:
                with charged(self._run.recorder):
                    self._note_importance(step)

    def _note_importance(self, step: Step) -> None:
        if self._noted != self._rounds and not step.end and (inspection := self._inspection()) is not None:
            self._noted = self._rounds
            if (importance := inspection.importance()) is not None:
                step.note(IMPORTANCE, **importance)

    def _inspection(self) -> Inspection | None:
        model, call = self._model(), self._call
        if call.data is None:
            return None
        if (folds := private.folds(model)) is not None:
            subjects = [Subject(booster, held_out, held_out) for booster, held_out in folds]
        elif hasattr(model, "predict"):
            held_out = [data for data, _ in call.evals if data is not call.data]
            subjects = [Subject(model, held_out[-1] if held_out else call.data, call.data)]
        else:
            return None
        given: Mapping[str, Any] = self._run.recorder.options.settings.hyperparameters
        return Inspection(subjects, {**call.parameters, **given})


def _scalars(
    names: tuple[str, ...],
    training_set: str | None,
    rows: int | None,
    rounds: Sequence[int],
    scores: list[list[Any]],
) -> dict[str, list[float]]:
    """A column for each."""
    found = {name: list(map(float, column)) for name, column in zip(names, scores, strict=True)}
    if (loss := metrics.main_loss(names, training_set)) is not None:
        found[LOSS] = found[loss]
    if rows is not None:
        found[BATCH_SIZE] = [float(rows)] * len(rounds)
    return found
