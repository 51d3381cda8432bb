"""Read variables and other tensors into steps that are due. One serves both adapters of a run."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from otel_ml.adapters.evidence import charged
from otel_ml.adapters.keras import arrays, naming, private
from otel_ml.adapters.keras.evidence import Movements, Origins, Trainings, is_due
from otel_ml.adapters.keras.hearing import Board
from otel_ml.adapters.optimizers import OptimizerSettings
from otel_ml.collections import DEFAULT_TF_COLLECTIONS
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.collections.collection import added_tensors
from otel_ml.recording.run import Run
from otel_ml.telemetry.step import BATCH_SIZE, GRAD_NORM, LEARNING_RATE, LOSS, Step


class Capture:
    def __init__(self, run: Run) -> None:
        self.run, self.names = run, naming.Names()
        self.origins, self.movements, self.trainings = Origins(self.names.gradient), Movements(), Trainings()
        self.fitting = 0  # How many of Keras's loops are running.
        self._watched: dict[int, tuple[weakref.ref[Any], str | None]] = {}
        self._labels: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._settings = OptimizerSettings(run.recorder)
        self._ready = False
        settings = run.recorder.options.settings
        self.anything_chosen = bool(settings.collections or settings.include_regex)
        run.recorder.watchers.append(self)

    @classmethod
    def of(cls, run: Run) -> Capture:
        return next((each for each in run.recorder.watchers if isinstance(each, cls)), None) or cls(run)

    def prepare(self) -> None:
        """This starts the recorder."""
        if not self._ready:
            self._ready = True
            recorded = {Keys.METRICS, Keys.TENSORFLOW_SUMMARIES}
            self.run.recorder.catalog.include(
                DEFAULT_TF_COLLECTIONS | {Keys.LAYERS}, recorded, naming.REGEXES
            )

    @property
    def wants_activations(self) -> bool:
        return self.anything_chosen and self.run.recorder.catalog.wants_activations

    def read(self, step: Step, named: Iterable[tuple[str, Any, str]], *, settled: bool = True) -> None:
        """A value may be a function that makes it. The first reading of a name stands, if `settled`."""
        self.prepare()
        recorder = self.run.recorder
        new = (each for each in named if not settled or each[0] not in step.readings)
        found = (
            (name, value() if callable(value) else arrays.readable(value), uses)
            for name, value, uses in recorder.wanted(new, [(step.mode, step.due)])
        )
        recorder.read(step, (each for each in found if each[1] is not None), settled=settled)

    def weights(self, step: Step, variables: Sequence[Any], values: Iterable[Any] | None = None) -> None:
        def named() -> Iterator[tuple[str, Any, str]]:
            pairs = (
                ((each, each) for each in variables)
                if values is None
                else zip(variables, values, strict=True)
            )
            for variable, value in pairs:
                if variable is not None:
                    name, home = self.names.weight(variable, in_fit=self.fitting > 0)
                    yield name, value, home

        self.name_watched()
        self.read(step, named())
        if values is None and is_due(step):
            with charged(self.run.recorder):
                self.movements.step_begins(step, variables)

    def optimizer_state(self, step: Step, optimizer: Any) -> None:
        if self.run.recorder.catalog.wants_optimizer:
            label, named = self._labels.get(optimizer) or self.describe(optimizer), {}
            for variable in optimizer.variables:  # A loss scaler's come before its optimizer's namesakes.
                named[naming.optimizer_variable(label, variable)] = variable
            self.read(step, ((name, each, Keys.OPTIMIZER_VARIABLES) for name, each in named.items()))

    def describe(self, optimizer: Any) -> str:
        """Its settings become hyperparameters. Returns its label."""
        if (label := self._labels.get(optimizer)) is not None:
            return label
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        kind = label = type(inner).__name__
        count = 1
        while label in self._labels.values():
            count += 1
            label = f"{kind}#{count}"
        self._labels[optimizer] = label
        self._settings.add(kind, _settings(inner))
        return label

    def summary(self, name: str, value: float) -> None:
        """One that is named like a scalar of ours may be an epoch's mean, and must not replace that."""
        self.prepare()
        if name in (LOSS, BATCH_SIZE, GRAD_NORM, LEARNING_RATE):
            name = f"summaries/{name}"
        self.run.save_scalar(name, value)
        self.run.save_tensor(name, np.array([value]), Keys.TENSORFLOW_SUMMARIES)

    def watch(self, model: Any, name: str | None) -> None:
        self._watched[id(model)] = weakref.ref(model), name
        Board.model_names.add(model.name)

    def name_watched(self) -> list[Any]:
        """Returns the watched models' variables, which they may have got only now."""
        found = []
        for key, (reference, name) in list(self._watched.items()):
            if (model := reference()) is None:
                del self._watched[key]
                continue
            found += (variables := _variables_of(model))
            for variable in variables if name else ():
                self.names.give(variable, f"{name}_{naming.own_name(variable)}")
        return found

    def step_begins(self, step: Step) -> None:
        if self._watched:
            self.weights(step, self.name_watched())
        if self.anything_chosen and added_tensors:
            self.read(step, ((name, each, Keys.DEFAULT) for name, each in list(added_tensors.items())))

    def step_ends(self, step: Step) -> None:
        pass


def _variables_of(model: Any) -> list[Any]:
    return list(model.weights if hasattr(model, "weights") and hasattr(model, "built") else model.variables)


def _settings(optimizer: Any) -> dict[str, Any]:
    try:
        config = dict(optimizer.get_config())
    except Exception:  # A schedule or an optimizer of the user's need not have one.
        return {}
    if isinstance(rate := config.get(LEARNING_RATE), float):
        config[LEARNING_RATE] = float(f"{rate:.7g}")  # It has been through float32.
    elif rate is not None:
        config[LEARNING_RATE] = type(private.rate_of(optimizer)).__name__
    return {
        name: each for name, each in config.items() if name != "name" and isinstance(each, str | int | float)
    }
