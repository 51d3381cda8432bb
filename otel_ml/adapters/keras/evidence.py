"""Turn a train step's probes and variables into evidence for diagnosis. It imports no framework."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from otel_ml.adapters import evidence
from otel_ml.adapters.keras import arrays
from otel_ml.adapters.keras.notes import Activation, Kind, Note
from otel_ml.store.notes import ORIGIN, TRAINING, UNITS
from otel_ml.telemetry.step import Step


def is_due(step: Step) -> bool:
    return evidence.is_due([(step.mode, step.due)])


class Trainings:
    """Where another begins, the loss is expected to leap. Where two are at odds, it need not fall."""

    def __init__(self) -> None:
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._last: weakref.ref[Any] | None = None  # The optimizer.
        self._shared = False
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # All that have acted.
        self._followers: weakref.WeakSet[Any] = weakref.WeakSet()

    def begins(self, step: Step, model: Any, *, single: bool) -> None:
        """A `single` batch of a model that has had one before is its turn, as in a GAN."""
        optimizer, known = getattr(model, "optimizer", None) or model, model in self._models
        if self._last is not None and self._last() is not optimizer and not (single and self._shared):
            self._shared = single and known
            step.note(TRAINING, **{"shared": True} if self._shared else {"resumed": known})
        self._models.add(model)
        self._optimizers.add(optimizer)
        self._last = weakref.ref(optimizer)

    def tape_step(self, step: Step, optimizer: Any, *, resumed: bool) -> None:
        """In a loop of the program's own, a training begins with an optimizer that is new."""
        if optimizer not in self._optimizers:
            if self._last is not None:
                step.note(TRAINING, resumed=resumed)
            self._optimizers.add(optimizer)
            self._last = weakref.ref(optimizer)

    def takes_its_turn(self, step: Step, optimizer: Any) -> None:
        """It followed another within the step, with a loss of its own."""
        if optimizer not in self._followers:
            self._followers.add(optimizer)
            self._optimizers.add(optimizer)
            step.note(TRAINING, shared=True)


class Origins:
    def __init__(self, name_gradient: Callable[[Any], str]) -> None:
        self._name_gradient = name_gradient
        self._first: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # By optimizer.

    def examine(self, step: Step, loss: float | None, probes: Sequence[Note], optimizers: list[Any]) -> None:
        """An ordinary step is read late, so this may hear of a later step first."""
        bad_loss = loss is not None and not math.isfinite(loss)
        gradients = [each for each in probes if each.kind is Kind.GRADIENT_SUMS and not _is_finite(each)]
        key = optimizers[0] if optimizers else self
        if not (bad_loss or gradients) or self._first.get(key, math.inf) <= step.number:
            return
        self._first[key] = step.number
        values = [each for each in probes if each.kind is Kind.VALUE_SUMS]
        spoilt = [each.about for each in values if not _is_finite(each)]
        origin: dict[str, Any] = {"where": "unknown"}
        if None in spoilt:
            origin = {"where": "input", "subject": "input"}
        elif not bad_loss:
            origin = self._in_gradients(gradients[0])
        elif spoilt:
            origin = {"where": "module", "subject": spoilt[0]}
        elif any(each.about is not None for each in values):
            origin = {"where": "loss", "subject": "loss"}
        if any(each.about is None for each in values):
            origin["batch_finite"] = None not in spoilt
        step.note(ORIGIN, ago=0, **origin)

    def _in_gradients(self, probe: Note) -> dict[str, Any]:
        """A bad gradient spoils those of all the layers before it, so the last layer's is the first."""
        variables = (probe.about[index]() for index in np.flatnonzero(~np.isfinite(_sums(probe))))
        if not (names := [self._name_gradient(each) for each in variables if each is not None]):
            return {"where": "unknown"}
        layer = names[-1].rpartition("/")[0]
        subject = next(name for name in names if name.rpartition("/")[0] == layer)
        return {"where": "gradient", "subject": subject, "others": len(names) - 1}


def _sums(probe: Note) -> Any:
    return arrays.as_numpy(probe.scalars[0])


def _is_finite(probe: Note) -> bool:
    return all(map(math.isfinite, _sums(probe).tolist()))


def note_units(step: Step, seen: Iterable[tuple[Activation, Any]]) -> None:
    """Of a layer's calls in one step, the first stands."""
    modules: dict[str, dict[str, Any]] = {}
    for about, sample in seen:
        shared = about.layer in modules and modules[about.layer].get("after") != about.after
        name = about.after if shared and about.after else about.layer
        if name in modules or (about.is_output and about.kind in evidence.FLAT):
            continue  # A confident model's output is flat.
        values = np.moveaxis(arrays.as_numpy(sample), about.axis, -1).astype(np.float32, copy=False)
        if values.size:
            values = values.reshape(-1, values.shape[-1])
            if about.kind in evidence.FLAT:
                middle, reach = evidence.FLAT[about.kind]
                share = np.mean(np.abs(values - middle) > reach)
            else:
                share = np.mean(values.max(0) <= evidence.SILENT[about.kind])
            rows, units = values.shape
            modules[name] = evidence.describe_units(about.kind, units, rows, float(share), about.after)
    if modules:
        step.note(UNITS, modules=modules)


class Movements:
    """How far a summarised step moves each variable, from a fixed sample of its values."""

    def __init__(self) -> None:
        self._before: weakref.WeakKeyDictionary[Step, dict[int, Any]] = weakref.WeakKeyDictionary()
        self._last: dict[str, Any] = {}  # Each one's sample, after the last such step.

    def step_begins(self, step: Step, variables: Iterable[Any]) -> None:
        before = self._before.setdefault(step, {})
        for each in variables:
            if getattr(each, "trainable", False) and id(each) not in before:
                before[id(each)] = _sample(arrays.readable(each))

    def step_ends(self, step: Step, trained: Iterable[tuple[str, Any, Any, bool]]) -> None:
        """Takes each variable with its name, its gradient, and whether an optimizer was given that."""
        samples, movements = self._before.pop(step, {}), []
        for name, variable, gradient, owned in trained:
            before, after = samples.get(id(variable)), _sample(arrays.readable(variable))
            if before is None or after is None:
                continue
            with np.errstate(all="ignore"):
                change, size = float(np.linalg.norm(after - before)), float(np.linalg.norm(before))
            still = not change and np.array_equal(self._last.get(name, ()), after)
            # A sparse gradient may miss the sample, so it counts only if it has moved it.
            pushed = bool(change if (push := _sample(gradient)) is None else push.any())
            movements.append(evidence.Movement(name, owned, change, size, pushed, still))
            self._last[name] = after
        evidence.note_updates(step, movements)


def _sample(array: Any) -> Any:
    if array is None or hasattr(array, "tocsr") or "float" not in str(array.dtype) or not arrays.size(array):
        return None
    places = evidence.places(arrays.size(array))
    if hasattr(array, "detach"):  # Only the sample leaves torch's device.
        return arrays.as_numpy(array.detach().reshape(-1)[places.tolist()]).astype(np.float64)
    return np.asarray(array).take(places).astype(np.float64)
