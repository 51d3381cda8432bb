"""The first step at which two runs' losses, and their tensors, part ways."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from otel_ml.cli.contents import Contents
from otel_ml.collections import ModeKeys
from otel_ml.store.errors import RunError
from otel_ml.store.summary_frames import SummaryFrames

_FIGURES = ("l2", "mean", "std", "min", "max")
_COUNTS = ("nan_count", "inf_count", "count")


class Parting(NamedTuple):
    mode: str
    step: int
    worker: str
    name: str
    figure: str  # What differs: the value, a statistic, an element.
    before: float
    after: float
    agreed_until: int | None  # The last step before it that both runs have.
    others: tuple[str, ...] = ()  # Further tensors that differ at that step.


class Agreement(NamedTuple):
    compared: int  # Steps that both runs have, up to the parting.
    parting: Parting | None


Difference = tuple[str, str, float, float]  # A tensor's name, the figure, and that in either run.


def of_losses(first: Contents, second: Contents, tolerance: float) -> Agreement:
    """Of every scalar with `loss` in its name. Others may be times or rates, which never agree."""
    found = []
    for mode, worker in _shared(first, second):
        names = {*first.run.scalar_names(mode)}.intersection(second.run.scalar_names(mode))
        losses = sorted(
            (name for name in names if "loss" in name.lower()), key=lambda name: (name != "loss", name)
        )
        found += [_of_scalar(first, second, name, mode, worker, tolerance) for name in losses]
    return _earliest(found)


def _of_scalar(
    first: Contents, second: Contents, name: str, mode: ModeKeys, worker: str, tolerance: float
) -> Agreement:
    (steps, before), (other_steps, after) = (each.run.scalars(name, mode, worker) for each in (first, second))
    steps, ours, theirs = np.intersect1d(steps, other_steps, return_indices=True)
    before, after = before[ours], after[theirs]
    for row in np.flatnonzero(_differ(before, after, tolerance))[:1].tolist():
        place = mode.name.lower(), int(steps[row]), worker, name, "value"
        return Agreement(
            row + 1,
            Parting(*place, float(before[row]), float(after[row]), int(steps[row - 1]) if row else None),
        )
    return Agreement(len(steps), None)


def of_tensors(
    first: Contents, second: Contents, tolerance: float, progress: Callable[[float], None]
) -> Agreement:
    places = _shared(first, second)
    tensors = (_Tensors(first, second, mode, worker, tolerance) for mode, worker in places)
    return _earliest([each.compare(progress, done, len(places)) for done, each in enumerate(tensors)])


class _Tensors:
    """Statistics are compared where both runs have them, and every element where both saved the values."""

    def __init__(
        self, first: Contents, second: Contents, mode: ModeKeys, worker: str, tolerance: float
    ) -> None:
        self._runs, self._mode, self._worker, self._tolerance = (first, second), mode, worker, tolerance
        self._frames = [SummaryFrames(each.run, mode, worker) for each in self._runs]
        before, after = ({name for names in each.tensors.values() for name in names} for each in self._runs)
        self._names = before & after
        rows = [{name: row for row, name in enumerate(frames.names)} for frames in self._frames]
        self._summarised = [name for name in rows[0] if name in rows[1] and name in self._names]
        self._rows = [np.array([own[name] for name in self._summarised], int) for own in rows]
        self._unsummarised = self._names.difference(self._summarised)

    def compare(self, progress: Callable[[float], None], done: int, total: int) -> Agreement:
        """This is one of `total` such comparisons, of which some are `done`."""
        before, after = (
            {*frames.steps, *each.saved_steps(self._mode)}
            for frames, each in zip(self._frames, self._runs, strict=True)
        )
        steps = sorted(before & after)
        compared, agreed_until = 0, None
        for number, step in enumerate(steps):
            results = [*self._of_statistics(step), *self._of_records(step)]
            if differences := [*filter(None, results)]:
                name, figure, ours, theirs = differences[0]
                others = tuple(dict.fromkeys(other for other, *_ in differences if other != name))
                place = self._mode.name.lower(), step, self._worker
                return Agreement(
                    compared + 1, Parting(*place, name, figure, ours, theirs, agreed_until, others)
                )
            if results:
                compared, agreed_until = compared + 1, step
            progress((done + number / len(steps)) / total)
        return Agreement(compared, None)

    def _of_statistics(self, step: int) -> Iterator[Difference | None]:
        """None says that something was compared."""
        before, after = (
            frames.statistics(step)[rows] for frames, rows in zip(self._frames, self._rows, strict=True)
        )
        in_both = (before["count"] >= 0) & (after["count"] >= 0)
        # A mean near zero is what is left of larger numbers, and is no more exact than they are.
        typical = before["l2"] / np.sqrt(np.maximum(before["count"], 1))
        differing = {key: before[key] != after[key] for key in _COUNTS}
        differing |= {key: _differ(before[key], after[key], self._tolerance, typical) for key in _FIGURES}
        if in_both.any():
            yield None
        for row in np.flatnonzero(in_both & np.any([*differing.values()], axis=0)):
            key = next(key for key in differing if differing[key][row])
            yield self._summarised[row], key, float(before[key][row]), float(after[key][row])

    def _of_records(self, step: int) -> Iterator[Difference | None]:
        raw = self._names.intersection(*(frames.raw_names(step) for frames in self._frames))
        for name in sorted(raw):
            with contextlib.suppress(RunError):  # It is damaged, and the reader has said so.
                yield self._of_values(name, step)
        # Asking for each tensor would be slow on a rank that has none of its own.
        held = (frames.recorded_names(step).union(frames.names) for frames in self._frames)
        for name in sorted(self._unsummarised.intersection(*held) - raw if self._unsummarised else ()):
            before, after = (self._figures(each, name, step) for each in self._runs)
            # Frameworks define a reduction such as `std` in their own ways, so against a summary few will do.
            alike = before if ("count" in before) == ("count" in after) else ("min", "max", "mean")
            for key in (key for key in alike if key in before and key in after):
                differs = _differ(before[key], after[key], self._tolerance, before.get("std", 0.0))
                yield (name, key, before[key], after[key]) if differs else None

    def _figures(self, contents: Contents, name: str, step: int) -> dict[str, float]:
        if summary := contents.summary(name, step, self._mode, self._worker):
            return {key: getattr(summary, key) for key in (*_COUNTS, *_FIGURES)}
        return contents.reductions(name, step, self._mode, self._worker)

    def _of_values(self, name: str, step: int) -> Difference | None:
        before, after = (each.run.tensor(name).value(step, self._mode, self._worker) for each in self._runs)
        if before.size != after.size:
            return name, "count", before.size, after.size
        if before.dtype.kind not in "biufc" or after.dtype.kind not in "biufc" or not before.size:
            return None
        ours, theirs = before.ravel() * 1.0, after.ravel() * 1.0
        typical = np.abs(ours[np.isfinite(ours)]).sum(dtype=float) / ours.size
        for at in np.flatnonzero(_differ(ours, theirs, self._tolerance, typical))[:1]:
            index = [*map(int, np.unravel_index(at, before.shape))]
            return name, f"element {index}", float(ours[at].real), float(theirs[at].real)
        return None


def _shared(first: Contents, second: Contents) -> list[tuple[ModeKeys, str]]:
    modes = [mode for mode in first.modes if mode in second.modes]
    return [(mode, worker) for mode in modes for worker in first.workers if worker in second.workers]


def _differ(before: Any, after: Any, tolerance: float, typical: Any = 0.0) -> NDArray[np.bool_]:
    """NaN agrees with NaN, and an infinity with itself."""
    with np.errstate(all="ignore"):
        allowed = tolerance * np.fmax(np.maximum(np.abs(before), np.abs(after)), typical)
        close = np.isfinite(before) & np.isfinite(after) & (np.abs(before - after) <= allowed)
    return np.asarray(np.logical_not(close | (before == after) | (np.isnan(before) & np.isnan(after))))


def _earliest(found: list[Agreement]) -> Agreement:
    """In the first mode that has a parting: what training changed, evaluation only follows."""
    parted = [(each.parting, each) for each in found if each.parting]
    if not parted:
        return Agreement(max((each.compared for each in found), default=0), None)
    mode = parted[0][0].mode
    _, earliest = min(parted, key=lambda pair: (pair[0].mode != mode, pair[0].step))
    return earliest
