"""The steps of one session: of one `train`, `evaluate` or `predict`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from otel_ml.adapters.driving import Driver
from otel_ml.adapters.estimator import graphs
from otel_ml.adapters.estimator.description import Description
from otel_ml.adapters.estimator.plan import Plan, mode_of
from otel_ml.collections import DEFAULT_TF_COLLECTIONS
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.recorder import Found
from otel_ml.recording.run import MarkedStep, Run
from otel_ml.telemetry.step import BATCH_SIZE, LEARNING_RATE, LOSS, PREDICT, TRAIN

_REGEXES = {Keys.WEIGHTS: ["^weights/.*/((?!bias).)*$"], Keys.LOSSES: ["^loss$"]}
_END_OF_INPUT = (tf.errors.OutOfRangeError, StopIteration)


class Steps:
    """It never holds the session, so that it can be looked up by a weak reference to it."""

    def __init__(self, run: Run, description: Description) -> None:
        self._run, self._description = run, description
        self.mode = description.mode
        self._driver: Driver | None = None
        self._plan: Plan | None = None
        self._fetches: list[int] = []  # The identities of those that the plan was made for.
        self._unused = False  # The open step has not asked the session for anything yet.
        self._running = False
        self._gradients: list[Found] = []
        self._activations: list[Found] = []
        self._described = False

    def begin(self, session: Any) -> None:
        if self._unused or self.mode is None:
            return
        if self._driver is None:
            self._driver = self._new_driver(session, self.mode)
        self._driver.begin(self.mode)
        self._unused = True

    def before_run(self, session: Any, fetches: Any) -> dict[str, Any] | None:
        """What to fetch along with the step."""
        if self._plan is None:
            self.mode = self.mode or mode_of(session.graph, fetches)
            self._plan = Plan(session.graph, fetches, self.mode, self._description)
            self._fetches = list(map(id, graphs.flat(fetches)))
        elif list(map(id, graphs.flat(fetches))) != self._fetches:
            return None  # The session is the program's own, and is asked for something else.
        self.begin(session)
        plan, step = self._plan, self._step
        if step is None:
            return None
        self._unused, self._running = False, True
        wanted = dict(plan.always)
        if step.due or not self._described:  # Each new set of fetches has the graph optimised anew.
            wanted["settings"] = plan.settings
        if step.due:
            wanted.update(self._look(session, plan, step))
        return wanted

    def after_run(self, results: dict[str, Any] | None) -> None:
        plan, step = self._plan, self._step
        if not self._running or results is None or plan is None or step is None:
            return
        self._running = False
        if LOSS in results:
            step.add(LOSS, loss := sum(map(float, results[LOSS])) / len(results[LOSS]))
            if step.due:
                step.add_criterion(LOSS, loss)
        if LEARNING_RATE in results:
            step.observe(LEARNING_RATE, float(results[LEARNING_RATE]))
        if (size := len(results[BATCH_SIZE]) if BATCH_SIZE in results else plan.batch_size) is not None:
            step.add(BATCH_SIZE, size)
        if not self._described:
            self._describe(plan, results["settings"])
        if "gradients" in results:
            self._read_gradients(step, results["gradients"])
            self._read(step, self._activations, results["activations"])

    def end(self) -> None:
        """The step is over."""
        if self.mode == PREDICT:
            self.close(None)  # The program takes over, and may never ask for another batch.
        elif self._driver is not None and not self._unused:
            self._driver.end(counts=not self._running)
            self._running = False

    def close(self, error: BaseException | None) -> None:
        driver, self._driver = self._driver, None
        error = None if isinstance(error, _END_OF_INPUT) else error
        no_step = self._unused or self._running
        self._unused = self._running = False
        if driver is not None:
            try:
                if no_step and not isinstance(error, Exception):
                    driver.end(counts=False)
            finally:
                driver.close(error)

    @property
    def _step(self) -> MarkedStep | None:
        return None if self._driver is None else self._driver.step

    def _new_driver(self, session: Any, mode: str) -> Driver:
        if not self._described:
            self._run.recorder.catalog.include(DEFAULT_TF_COLLECTIONS, regexes=_REGEXES)
        resumed = None
        if mode == TRAIN and self._run.current() is None:
            counter = tf.compat.v1.train.get_global_step(session.graph)
            resumed = None if counter is None else int(session.run(counter))
        driver = Driver(self._run, exclusive=True, profiler="tensorflow", marks=mode != TRAIN)
        if resumed:
            driver.resume_at(TRAIN, resumed)
        return driver

    def _look(self, session: Any, plan: Plan, step: MarkedStep) -> dict[str, Any]:
        """Variables are read now, in a run of their own: within the step's, they would race its update."""
        recorder, look = self._run.recorder, [(step.mode, step.due)]
        if variables := recorder.wanted(plan.variables, look):
            self._read(step, variables, session.run([each for _, each, _ in variables]))
        self._gradients = recorder.wanted(plan.gradients, look)
        if recorder.catalog.wants_activations:
            internals = recorder.wanted(plan.internals, look)
            self._activations = recorder.wanted(plan.activations, look) + [
                each for each in internals if any(use.name != Keys.ALL for use in each[2])
            ]  # Only a regex of the user's own asks for them.
        return {
            "gradients": [
                {part: each for part, each in gradient._asdict().items() if each is not None}
                for _, (gradient, _), _ in self._gradients
            ],
            "activations": [each for _, each, _ in self._activations],
        }

    def _read(self, step: MarkedStep, wanted: list[Found], arrays: list[Any]) -> None:
        found = [(name, array, uses) for (name, _, uses), array in zip(wanted, arrays, strict=True)]
        if found:
            self._run.recorder.read(step, found, settled=True)

    def _read_gradients(self, step: MarkedStep, fetched: list[dict[str, Any]]) -> None:
        if any("scale" in each and not np.isfinite(each["values"]).all() for each in fetched):
            step.scaled = step.skipped = True  # An overflow, which a loss scaler throws away.
            return
        arrays = []
        for (_, (_, shape), _), parts in zip(self._gradients, fetched, strict=True):
            array = parts["values"]
            if parts.get("scale"):
                array = array / parts["scale"]
            arrays.append(graphs.densified(array, parts["rows"], tuple(shape)) if "rows" in parts else array)
        self._read(step, self._gradients, arrays)

    def _describe(self, plan: Plan, settings: dict[str, Any]) -> None:
        self._described = True
        if plan.optimizer is not None:
            # By way of text, so that a float32 reads as it was written.
            numbers = {name: float(str(value)) for name, value in settings.items()}
            finite = {name: value for name, value in numbers.items() if math.isfinite(value)}
            recorder = self._run.recorder
            recorder.hyperparameters = {"optimizer": plan.optimizer, **finite, **recorder.hyperparameters}
