"""Read weights, gradients, activations and optimizer state on steps that are due. This waits for them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from otel_ml.adapters.mxnet import private
from otel_ml.adapters.mxnet.batches import leaves
from otel_ml.adapters.mxnet.engine import Engine
from otel_ml.adapters.mxnet.models import Named, Names, parameters_in
from otel_ml.collections import DEFAULT_MXNET_COLLECTIONS
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.recorder import Recorder
from otel_ml.telemetry.step import GRADIENT_PREFIX, OPTIMIZER_PREFIX, TRAIN, Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look

_REGEXES = {Keys.LOSSES: [".*loss._(?!input).*output"]}
_BY_REGEX = "\0statistics"  # The home of tensors that only a regex can choose.
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")


class Capture:
    def __init__(self, recorder: Recorder, engine: Engine, names: Names) -> None:
        self._recorder, self._engine, self._names = recorder, engine, names
        self._included = False

    def weights(self, step: Step, look: Look, parameters: Named, skip: Container[str] = ()) -> None:
        named = (
            (name, copies[0], _home(each.name))
            for name, each in parameters
            if name not in step.readings and name not in skip and (copies := _copies(each))
        )
        self._read(step, look, named, self._engine.fetch, settled=True)

    def gradients(
        self,
        step: Step,
        look: Look,
        parameters: Named,
        scale: float | None = None,
        skip: Container[str] = (),
        *,
        only_fresh: bool = True,
    ) -> None:
        """Added up over the devices, as the trainer will."""

        def fetch(parts: list[Any]) -> Any:
            values = [each for each in map(self._engine.fetch, parts) if each is not None]
            if len(values) < len(parts):
                return None
            with np.errstate(all="ignore"):
                total = sum(values[1:], values[0])
                return total if scale is None else total.astype(np.float32) / scale

        named = (
            (GRADIENT_PREFIX + name, parts, Keys.GRADIENTS)
            for name, each in parameters
            if GRADIENT_PREFIX + name not in skip and (parts := _gradients(each, only_fresh))
        )
        self._read(step, look, named, fetch, settled=False)

    def activations(self, step: Step, look: Look, prefix: str, home: str, values: Any) -> None:
        """The first call of a block in a step is the one recorded."""
        found = leaves(prefix, values if isinstance(values, dict | list | tuple) else [values])
        named = ((name, array, home) for name, array in found if name not in step.readings)
        self._read(step, look, named, self._engine.fetch, settled=True)

    def optimizer_state(self, step: Step, look: Look, trainer: Any, parameters: Named) -> None:
        states = private.optimizer_states(trainer)
        named = (
            (f"{OPTIMIZER_PREFIX}{name}/state{path}", array, Keys.OPTIMIZER_VARIABLES)
            for index, (name, _) in enumerate(parameters)
            for path, array in leaves("", states.get(index))
        )
        self._read(step, look, named, self._engine.fetch, settled=True)

    # For steps that are marked by hand: a watched model is read even if it is never seen to run.

    def step_begins(self, step: Step) -> None:
        self.weights(step, [(step.mode, step.due)], self._watched())

    def step_ends(self, step: Step) -> None:
        if step.mode == TRAIN and not any(name.startswith(GRADIENT_PREFIX) for name in step.readings):
            self.gradients(step, [(step.mode, step.due)], self._watched(), only_fresh=False)

    def _watched(self) -> Named:
        return self._names.named(each for block in self._names.watched for each in parameters_in(block))

    def _read(
        self,
        step: Step,
        look: Look,
        named: Iterable[tuple[str, Any, str]],
        fetch: Callable[[Any], Any],
        *,
        settled: bool,
    ) -> None:
        recorder = self._recorder
        if not self._included:
            self._included = True
            recorder.catalog.include(DEFAULT_MXNET_COLLECTIONS, regexes=_REGEXES)
        for name, source, uses in recorder.wanted(named, look):  # One at a time, since each is copied.
            if (values := fetch(source)) is not None:
                recorder.read(step, [(name, values, uses)], settled=settled)


def _copies(parameter: Any) -> list[Any]:
    """One for each device. There are none before it is initialised, or if only a key-value store has it."""
    with suppress(Exception):
        return list(parameter.list_data())
    return []


def _gradients(parameter: Any, only_fresh: bool) -> list[Any]:
    copies = _copies(parameter) if parameter.grad_req != "null" else []
    pairs = zip(copies, parameter.list_grad() if copies else (), strict=True)
    return [gradient for weights, gradient in pairs if not only_fresh or private.has_fresh_gradient(weights)]


def _home(name: str) -> str:
    if name.endswith(_STATISTICS):
        return _BY_REGEX
    return Keys.BIASES if name.endswith(("bias", "beta")) else Keys.WEIGHTS
