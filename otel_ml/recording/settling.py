"""Bring a step's parts together, once its accelerator has delivered them."""

from __future__ import annotations

import math
from bisect import bisect_right

from otel_ml._faults import warn_once
from otel_ml.collections import CollectionKeys
from otel_ml.recording.catalog import Catalog
from otel_ml.recording.passes import UNNAMED, Metric
from otel_ml.telemetry.step import GRAD_NORM, GRADIENT_PREFIX, LOSS, TRAIN, Reading, Step


def finish_late(step: Step) -> None:
    try:
        for late in step.late:
            late.finish(step)
    except Exception as error:  # A gradient with no summary would be taken for one that is not finite.
        step.readings = {name: each for name, each in step.readings.items() if each.summary is not None}
        if not isinstance(error, TimeoutError):
            raise
        warn_once("stuck accelerator", f"{error}, so the last steps lack their values")
    step.late = ()
    if step.device_times:
        _move_to_device_time(step, step.device_times)


def _move_to_device_time(step: Step, reached: dict[int, int]) -> None:
    """The host only queues work. A moment counts as passed once the accelerator has caught up with it.

    So `data` becomes the time that the accelerator stood idle for it, not the time that loading took.
    """
    queued = sorted(reached)

    def moved(at: int) -> int:
        index = bisect_right(queued, at)
        return max(at, reached[queued[index - 1]]) if index else at

    step.stamps[1::2] = map(moved, step.stamps[1::2])
    step.start, step.end = moved(step.start), max(moved(step.start), moved(step.end))


def settle(step: Step, catalog: Catalog) -> None:
    """Work out the scalars that derive from others. One that the user saved under the same name stands."""
    if (postponed := step.postponed) is not None:
        step.postponed = None
        postponed()
    if step.criteria:
        _take_unnamed_losses(step)
    if not step.counts or not (step.sums or step.observed or step.criteria or step.norms or step.readings):
        step.scalars = step.saved
        return
    derived = {**step.sums, **step.observed}
    if step.criteria and step.mode != TRAIN:
        minimised = [each for each in step.criteria if not isinstance(each[0], Metric)]
        derived[LOSS] = sum(value for _, value in minimised or step.criteria)
    step.readings = {name: each for name, each in step.readings.items() if not each.unclaimed}
    gradients = [each for each in step.readings.values() if CollectionKeys.GRADIENTS in each.uses]
    whole = gradients and not any(each.shard for each in gradients)
    if whole and catalog.sees_every_gradient([(step.mode, step.due)]):
        derived[GRAD_NORM] = math.hypot(*map(_norm, gradients))
    elif step.norms:
        derived[GRAD_NORM] = math.hypot(*step.norms.values())
    if step.scaled and (step.skipped or not math.isfinite(derived.get(GRAD_NORM, 0))):
        # An overflow under a loss scaler is routine. Its gradients were thrown away, and tell nothing.
        step.skipped = True
        derived.pop(GRAD_NORM, None)
        step.readings = {
            name: each for name, each in step.readings.items() if not name.startswith(GRADIENT_PREFIX)
        }
    step.scalars = {**derived, **step.saved}


def _take_unnamed_losses(step: Step) -> None:
    """They are a step's loss only if nothing else is: no backward pass, no loss module and no trainer."""
    if unnamed := [value for name, value in step.criteria if name == UNNAMED]:
        step.criteria = [each for each in step.criteria if each[0] != UNNAMED]
        if step.counts and step.mode != TRAIN and not step.criteria and LOSS not in step.sums:
            step.add(LOSS, sum(unnamed))


def _norm(reading: Reading) -> float:
    summary = reading.summary
    if summary is None or summary.nan_count:
        return math.nan
    return math.inf if summary.inf_count else summary.l2
