"""A scalar's history: from the step table, or else from the tensors of one element."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from otel_ml.collections import CollectionKeys, ModeKeys
from otel_ml.store.errors import TensorUnavailableForStep
from otel_ml.store.stored_attempt import Attempt
from otel_ml.store.table import Series, sort_series

if TYPE_CHECKING:
    from otel_ml.store.run import Run

_LOSS = "loss"
_SAVE_SCALAR_PREFIX = "scalar/"
# Beside its name, which the shape's labels repeat, the record of one number is never larger.
_MAX_RECORD_OVERHEAD = 256


def names(run: Run, attempt: Attempt, mode: ModeKeys | None) -> list[str]:
    tabled = _tabled_names(attempt, mode)
    if _tabled_names(attempt, None):
        return sorted(tabled)
    mode = _mode_of_tensors(run, mode or ModeKeys.GLOBAL)
    found = {name.removeprefix(_SAVE_SCALAR_PREFIX) for name in _single_numbers(run, attempt, mode)}
    return sorted(found | ({_LOSS} if _loss_tensor(run, mode) else set()))


def series(run: Run, attempt: Attempt, name: str, mode: ModeKeys, worker: str | None) -> Series:
    attempt.check_worker(worker)
    for candidate in attempt.streams.refresh().workers if worker is None else [worker]:
        if mode is ModeKeys.GLOBAL:
            steps, values = _at_global_steps(attempt, name, candidate)
        else:
            steps, values = attempt.steps.table(candidate, mode).scalars.get(name, _series({}))
        if len(steps):
            return steps.copy(), values.copy()
    return _series({}) if name in _tabled_names(attempt, None) else _from_tensor(run, name, mode, worker)


def _tabled_names(attempt: Attempt, mode: ModeKeys | None) -> set[str]:
    outlines = map(attempt.steps.outline, attempt.streams.refresh().workers)
    wanted = ModeKeys if mode in (None, ModeKeys.GLOBAL) else [mode]
    return {name for outline in outlines for each in outline if each in wanted for name in outline[each]}


def _at_global_steps(attempt: Attempt, name: str, worker: str) -> Series:
    parts = [_series({})]
    for mode, scalars in attempt.steps.outline(worker).items():
        block = attempt.steps.table(worker, mode) if name in scalars else None
        if block is None or name not in block.scalars:
            continue
        steps, values = block.scalars[name]
        if mode is not ModeKeys.GLOBAL:
            known = np.isin(steps, block.steps)
            steps, values = block.global_steps[np.searchsorted(block.steps, steps[known])], values[known]
        parts.append((steps, values))
    return sort_series(np.concatenate([s for s, _ in parts]), np.concatenate([v for _, v in parts]))


def _from_tensor(run: Run, name: str, mode: ModeKeys, worker: str | None) -> Series:
    mode = _mode_of_tensors(run, mode)
    tensor = next(filter(run.has_tensor, (_SAVE_SCALAR_PREFIX + name, name)), None)
    loss = _loss_tensor(run, mode) if name == _LOSS else None
    values = {}
    if chosen := loss or tensor:
        with contextlib.suppress(TensorUnavailableForStep):
            values = run.tensor(chosen).values(mode, worker)
    # MXNet saves a loss for each sample.
    numbers = {
        step: v for step, v in values.items() if v.dtype.kind in "biuf" and (v.size == 1 or (loss and v.size))
    }
    with np.errstate(all="ignore"):
        return _series({step: float(value.mean(dtype=np.float64)) for step, value in numbers.items()})


def _mode_of_tensors(run: Run, mode: ModeKeys) -> ModeKeys:
    """A script that never told smdebug its mode was training."""
    return ModeKeys.GLOBAL if mode is ModeKeys.TRAIN and not run.modes() else mode


def _loss_tensor(run: Run, mode: ModeKeys) -> str | None:
    """smdebug's hooks name the loss after its module, or its metric."""
    saved = run.tensor_names(mode=mode)
    candidates = (_SAVE_SCALAR_PREFIX + _LOSS, _LOSS, *run.tensor_names(collection=CollectionKeys.LOSSES))
    return next((name for name in candidates if name in saved), None)


def _single_numbers(run: Run, attempt: Attempt, mode: ModeKeys) -> Iterator[str]:
    """The tensors whose first value is one number."""
    seen = set()
    for worker, entries in list(attempt.catalog.refresh().entries[mode].items()):
        for step, entry in list(entries.items()):
            slots, spans, _ = entry.contents
            if slots in seen:
                continue
            seen.add(slots)
            for name, slot in slots.values.items():
                if spans[2 * slot + 1] <= _MAX_RECORD_OVERHEAD + 8 * len(name):
                    with contextlib.suppress(TensorUnavailableForStep):
                        value = run.tensor(name).value(step, mode, worker)
                        if value.size == 1 and value.dtype.kind in "biuf":
                            yield name


def _series(points: dict[int, float]) -> Series:
    return np.array(list(points), np.int64), np.array(list(points.values()), np.float64)
