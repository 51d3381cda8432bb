"""smdebug's runs have tensors at some steps, and nothing else. Make of them what the rules read."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_ml.collections import CollectionKeys, ModeKeys
from otel_ml.diagnosis.given import Statistics
from otel_ml.diagnosis.names import LOSS, TRAIN
from otel_ml.diagnosis.snapshot import Snapshot, is_gradient
from otel_ml.store.catalog import Entry
from otel_ml.store.errors import RunError
from otel_ml.store.fingerprints import Comparison
from otel_ml.store.notes import IMPORTANCE, UNITS, UPDATES, Note
from otel_ml.store.run import Run
from otel_ml.store.table import StepBlock
from otel_ml.tensors import summarize

_ACTIVATION = re.compile(r"(.*(relu|tanh|sigmoid).*?)(?:_output_0|/outputs)", re.IGNORECASE)
_GAIN = "feature_importance/total_gain/"
_FLAT = {"tanh": (-0.99, 0.99), "sigmoid": (0.005, 0.995)}
_MOST_KEPT = 50_000_000  # Values of weights that are held from one saved step to the next.


class ForeignFeed:
    """One worker's saved steps, in order."""

    def __init__(self, run: Run, worker: str, on_read: Callable[[int], None]) -> None:
        self._run, self._worker, self._on_read = run, worker, on_read
        self._done = -1
        self._weights: tuple[int, dict[str, NDArray[Any]]] = -1, {}

    def size(self) -> int:
        return len(self._entries())

    def _entries(self) -> dict[int, Entry]:
        return self._run._stored.catalog.entries[ModeKeys.GLOBAL].get(self._worker, {})

    def read(self) -> Iterator[StepBlock | Snapshot | Note]:
        entries, run = (
            [each for step, each in sorted(self._entries().items()) if step > self._done],
            self._run,
        )
        losses = run.tensor_names(collection=CollectionKeys.LOSSES) if entries else []
        weights = set(run.tensor_names(collection=CollectionKeys.WEIGHTS)) if entries else set()
        for entry in entries:
            yield from self._read_step(entry, losses, weights)
            self._done = entry.global_step
            self._on_read(1)

    def _read_step(self, entry: Entry, losses: list[str], weights: set[str]) -> Iterator[Any]:
        # A script that never told smdebug its mode was training.
        mode = ModeKeys.TRAIN if entry.mode is ModeKeys.GLOBAL else entry.mode
        word, step, slots = mode.name.lower(), entry.mode_step, entry.contents.slots
        rows: dict[str, Any] = {}
        scalars: dict[str, float] = {}
        units: dict[str, Any] = {}
        kept: dict[str, NDArray[Any]] = {}
        for name in dict.fromkeys([*slots.values, *slots.reductions]):
            value = _value(self._run, name, entry.global_step, self._worker) if name in slots.values else None
            if value is None:
                rows[name] = _from_reductions(self._run, name, entry.global_step, self._worker)
            elif (value.size == 1 and not is_gradient(name) and name not in weights) or name in losses:
                scalars[name.removeprefix("scalar/")] = float(value.real.mean(dtype=np.float64))
            else:
                rows[name] = summarize(value)[: len(Statistics._fields)]
                if (match := _ACTIVATION.fullmatch(name)) and value.ndim > 1:
                    units[match[1]] = _units(match[2].lower(), value, channels_last=name.endswith("s"))
                elif name in weights and sum(each.size for each in kept.values()) < _MOST_KEPT:
                    kept[name] = value
        if gains := {n.removeprefix(_GAIN): v for n, v in scalars.items() if n.startswith(_GAIN) and v > 0}:
            shares = {name: gain / sum(gains.values()) for name, gain in gains.items()}
            yield Note(IMPORTANCE, word, step, 0, {"shares": shares, "features": len(gains)})
        if units:
            yield Note(UNITS, word, step, 0, {"modules": units})
        if word == TRAIN and kept and (ratios := self._ratios(step, kept)):
            yield Note(UPDATES, word, step, 0, {"ratios": ratios})
        if rows:
            yield Snapshot(word, step, tuple(rows), np.array(list(rows.values()), np.float64))
        # XGBoost's first set is the training set, and Keras's `val_loss` is no loss of the step.
        if main := min((name for name in losses if name in scalars), key=_is_held_out, default=None):
            scalars.setdefault(LOSS, scalars.pop(main))
        one, zero = np.array([step]), np.zeros(1, np.int64)
        points = {name: (one, np.array([value])) for name, value in scalars.items() if "/" not in name}
        yield StepBlock(mode, one, np.array([entry.global_step]), zero, zero, zero.astype("u1"), {}, points)

    def _ratios(self, step: int, weights: dict[str, NDArray[Any]]) -> dict[str, float]:
        """On average, over the steps between two saves. Weights that did not move may be frozen."""
        (last, before), self._weights = self._weights, (step, weights)
        ratios = {}
        for name, value in weights.items():
            if name in before and before[name].shape == value.shape and value.dtype.kind == "f":
                old = before[name].astype(np.float64)
                size, change = float(np.linalg.norm(old)), float(np.linalg.norm(value - old))
                if size and change:
                    ratios[name] = change / size / max(step - last, 1)
        return ratios


def compare_weights(run: Run) -> Iterator[Comparison]:
    """As `fingerprints.compare` does, from the saved values."""
    weights = set(run.tensor_names(collection=CollectionKeys.WEIGHTS))
    mode = ModeKeys.TRAIN if run.modes() else ModeKeys.GLOBAL
    entries = run._stored.catalog.entries[mode]
    for step in run.steps(mode):
        saved = {worker: each[step] for worker, each in entries.items() if step in each}
        names = sorted(weights.intersection(*(entry.contents.slots.values for entry in saved.values())))
        if len(saved) < 2 or not names:
            continue
        sides: dict[tuple[int, ...], list[str]] = {}
        for worker, entry in saved.items():
            values = [_value(run, name, entry.global_step, worker) for name in names]
            if all(value is not None for value in values):
                sides.setdefault(tuple(hash(np.asarray(each).tobytes()) for each in values), []).append(
                    worker
                )
        if sum(map(len, sides.values())) > 1:
            usual = max(sides, key=lambda side: len(sides[side]))
            odd = tuple(worker for side in sides if side != usual for worker in sides[side])
            differing = tuple(n for at, n in enumerate(names) if any(side[at] != usual[at] for side in sides))
            yield Comparison(step, tuple(saved), odd, differing, len(names), False)


def _is_held_out(name: str) -> bool:
    return name.startswith(("val", "eval", "test"))


def _value(run: Run, name: str, step: int, worker: str) -> NDArray[Any] | None:
    """None if it is damaged, empty or no number."""
    try:
        value = run.tensor(name).value(step, worker=worker)
    except RunError:
        return None
    return value if value.size and value.dtype.kind in "biufc" else None


def _from_reductions(run: Run, name: str, step: int, worker: str) -> Statistics:
    try:
        saved = run.tensor(name).reduction_values(step, worker=worker)
    except RunError:
        saved = {}
    # Unlike a product or a sum, these are finite whenever the tensor is.
    found = {
        op: float(value.item())
        for (op, _), value in sorted(saved.items(), key=lambda item: not item[0][1])
        if op in ("min", "max", "mean", "std", "l2") and value.size == 1 and value.dtype.kind in "iuf"
    }
    least, most, mean, std, l2 = (found.get(op, math.nan) for op in ("min", "max", "mean", "std", "l2"))
    nans, infinities = (any(map(test, found.values())) for test in (math.isnan, math.isinf))
    if ("mean", True) in saved and math.isnan(std):
        mean, std = float(saved["mean", True].item()), 0.0  # Then the mean of magnitudes is its typical size.
    return Statistics(math.nan, least, most, mean, std, l2, math.nan, nans, infinities)


def _units(activation: str, value: NDArray[Any], channels_last: bool) -> dict[str, Any]:
    axis = 1 if value.ndim > 3 and not channels_last else -1
    by_unit = np.moveaxis(value.real, axis, 0).reshape(value.shape[axis], -1)
    found: dict[str, Any] = {"activation": activation, "units": len(by_unit), "rows": by_unit.shape[1]}
    if activation == "relu":
        return found | {"dead": float((by_unit == 0).all(axis=1).mean())}
    low, high = _FLAT[activation]
    return found | {"saturated": float(((by_unit < low) | (by_unit > high)).mean())}
