"""Each tensor's statistics and histogram over the run, at as many steps as a page has room for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from otel_ml.cli.bins import Floats, bins, even_counts
from otel_ml.cli.contents import Contents
from otel_ml.cli.thinning import evenly, stretches
from otel_ml.collections import ModeKeys
from otel_ml.store.summary_frames import SummaryFrames
from otel_ml.tensors import Summary

BINS = 32
NOT_FINITE = "NaN or Inf"

_QUANTILES = {"5%": 0.05, "25%": 0.25, "median": 0.5, "75%": 0.75, "95%": 0.95}
_OF_A_SUMMARY = ["min", "max", "mean", "std", "rms", "zeros", NOT_FINITE, *_QUANTILES]
_ROOM = 40_000  # Steps of all tensors together. Each takes about 110 bytes of the page.
_FEWEST_STEPS, _MOST_STEPS = 8, 200
_MOST_TENSORS = _ROOM // _FEWEST_STEPS
_MOST_STEPS_ON_S3 = 16  # Of a tensor that needs a request for each.
_MOST_RAW_VALUES = 2 * 10**9


@dataclass
class History:
    name: str
    collection: str
    mode: ModeKeys
    columns: list[str] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    stands_for: list[int] = field(default_factory=list)  # The middle of each step's stretch.
    figures: list[Floats] = field(default_factory=list)  # A row of `columns` for each step.
    counts: bytearray = field(default_factory=bytearray)  # BINS for each step, unless it has only reductions.
    size: int | None = None

    def column(self, key: str) -> Floats:
        values: Floats = np.array(self.figures)[:, self.columns.index(key)]
        return values

    def add_summary(self, step: int, stands_for: int, summary: Summary) -> None:
        bad = summary.nan_count + summary.inf_count
        self.columns, self.size = _OF_A_SUMMARY, summary.count + bad
        quantiles, counts = np.full(len(_QUANTILES), math.nan), np.zeros(BINS)
        if summary.count > 0 and summary.min < summary.max:
            edges, within = bins(summary)
            below = np.concatenate([[0], within.cumsum()])
            quantiles = np.interp(below[-1] * np.array([*_QUANTILES.values()]), below, edges)
            counts = even_counts(summary, BINS).clip(0)
        elif summary.count > 0:
            quantiles[:], counts[0] = summary.min, 1
        rms = summary.l2 / math.sqrt(summary.count) if summary.count > 0 else math.nan
        moments = summary.min, summary.max, summary.mean, summary.std, rms
        self._add(step, stands_for, [*moments, summary.zero_count, bad, *quantiles])
        # Square roots, so that a thin tail survives in one byte.
        self.counts.extend(np.ceil(255 * np.sqrt(np.nan_to_num(counts / counts.max()))).astype(np.uint8))

    def add_reductions(self, step: int, reductions: dict[str, float]) -> None:
        self.columns = self.columns or list(reductions)
        self._add(step, step, [reductions.get(op, math.nan) for op in self.columns])

    def _add(self, step: int, stands_for: int, figures: list[float]) -> None:
        self.steps.append(step)
        self.stands_for.append(stands_for)
        self.figures.append(np.array(figures, float))


def read(contents: Contents, progress: Callable[[float], object]) -> list[History]:
    """In the model's order, where that is known. Each is from the first mode and worker that have it."""
    homes = [(name, collection) for collection, names in contents.tensors.items() for name in names]
    kept = dict(homes[row] for row in evenly(range(len(homes)), _MOST_TENSORS))
    reader = _Reader(contents, kept, progress)
    return [history for mode in contents.modes for history in reader.read(mode)]


class _Reader:
    def __init__(
        self, contents: Contents, homes: dict[str, str], progress: Callable[[float], object]
    ) -> None:
        self._contents, self._unread, self._progress = contents, homes, progress
        self._total = max(len(homes), 1)
        self._steps_each = min(_ROOM // self._total, _MOST_STEPS)
        self._done = 0.0

    def read(self, mode: ModeKeys) -> Iterator[History]:
        for worker in self._contents.workers:
            frames = SummaryFrames(self._contents.run, mode, worker)
            if names := [name for name in frames.names if name in self._unread]:
                yield from self._keep(self._from_frames(frames, mode, names))
        yield from self._keep([self._from_records(name, mode) for name in self._unread])

    def _keep(self, histories: list[History]) -> Iterator[History]:
        for history in histories:
            if history.steps:
                del self._unread[history.name]
                yield history

    def _advance(self, tensors: float) -> None:
        self._done += tensors
        self._progress(min(self._done / self._total, 1))

    def _from_frames(self, frames: SummaryFrames, mode: ModeKeys, names: list[str]) -> list[History]:
        contents = self._contents
        histories = {name: History(name, self._unread[name], mode) for name in names}
        sharded = {name for name in names if contents.run.tensor(name).sharded}
        # Putting a tensor together reads every rank's part of it.
        most = max(self._steps_each // len(contents.workers), _FEWEST_STEPS) if sharded else self._steps_each
        for steps in _with_both_ends(frames.steps, most):
            for step, picked in _greatest(frames, steps).items():
                wanted = [name for name in picked if name in histories]
                whole = {name: contents.summary(name, step, mode) for name in sharded.intersection(wanted)}
                for name, summary in (frames.load(step, set(wanted) - sharded) | whole).items():
                    if summary is not None:
                        histories[name].add_summary(step, steps[len(steps) // 2], summary)
            self._advance(len(names) * len(steps) / len(frames.steps))
        return list(histories.values())

    def _from_records(self, name: str, mode: ModeKeys) -> History:
        """smdebug's tensors have raw values or reductions, which cost too much to read at every step."""
        contents, history = self._contents, History(name, self._unread[name], mode)
        steps = contents.tensor_steps(name, mode)
        if not steps:
            return history
        last = contents.summary(name, steps[-1], mode)
        affordable = _MOST_RAW_VALUES // self._total // max(last.count, 1) if last else _MOST_STEPS
        most = min(self._steps_each, _MOST_STEPS_ON_S3 if contents.remote else max(affordable, _FEWEST_STEPS))
        for step in evenly(steps, most):
            if last and (summary := contents.summary(name, step, mode)):
                history.add_summary(step, step, summary)
            elif not last and (reductions := contents.reductions(name, step, mode)):
                history.add_reductions(step, reductions)
        self._advance(1)
        return history


def _with_both_ends(steps: list[int], most: int) -> list[list[int]]:
    """Stretches of the steps. The first step and the last are each one of their own."""
    if len(steps) <= most:
        return [[step] for step in steps]
    between = steps[1:-1]
    return [steps[:1], *(between[part] for part in stretches(len(between), most - 2)), steps[-1:]]


def _greatest(frames: SummaryFrames, steps: list[int]) -> dict[int, list[str]]:
    """For each step, the tensors whose norm was greatest at it, or first not finite."""
    greatest, at = np.full(len(frames.names), -1.0), np.full(len(frames.names), -1)
    for step in steps:
        found = frames.statistics(step)
        norms = np.where(found["nan_count"] + found["inf_count"] > 0, np.inf, found["l2"])
        greater = (found["count"] >= 0) & (norms > greatest)
        greatest[greater], at[greater] = norms[greater], step
    picked: dict[int, list[str]] = {}
    for name, step in zip(frames.names, at.tolist(), strict=True):
        if step >= 0:
            picked.setdefault(step, []).append(name)
    return picked
