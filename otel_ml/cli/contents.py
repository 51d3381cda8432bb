"""A run's steps, scalars and tensors mode by mode, whoever wrote it.

The reader's GLOBAL stands for all modes together. Here it is only what was recorded in no mode, so that
going through the modes meets everything once.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from otel_ml.collections import NON_HISTOGRAM_COLLECTIONS, CollectionKeys, ModeKeys
from otel_ml.store.errors import (
    ShapeUnavailableForStep,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailableForStep,
)
from otel_ml.store.run import open_run
from otel_ml.store.table import Ints, Series, StepBlock
from otel_ml.tensors import Summary

GLOBAL = ModeKeys.GLOBAL
OTHER, WAIT = "other", "wait"

_PHASES = ("data", "forward", "backward", "optimizer", "checkpoint", WAIT)
_PARAMETERS = (CollectionKeys.WEIGHTS, CollectionKeys.BIASES, CollectionKeys.GRADIENTS)
_CATCH_ALL = (CollectionKeys.DEFAULT, CollectionKeys.ALL)
_NOT_THERE = (TensorUnavailableForStep, StepUnavailable, StepNotYetAvailable)


class Contents:
    """Without a `worker`, the first that has what is asked for answers."""

    def __init__(self, folder: str, attempt: int | None) -> None:
        self.run = open_run(folder, attempt)
        # Asked first: a run that ends while it is being read has not been read to its end.
        self.finished = self.run.finished
        self.run.dynamic_refresh = False
        self.stored = self.run._stored
        self.remote = self.stored.source.folder.remote
        self.workers = self.run.workers()
        self._non_finite: dict[tuple[int, ModeKeys], set[str]] = {}
        self._named_modes = [mode for mode in self.run.modes() if mode is not GLOBAL]
        has_global = GLOBAL in self.run.modes() or self.saved_steps(GLOBAL)
        self.modes = [*self._named_modes, GLOBAL] if has_global else self._named_modes

    @property
    def file_stem(self) -> str:
        """For the name of a file that is made from the run."""
        return re.sub(r"[^\w.-]", "_", self.run.name)

    def saved_steps(self, mode: ModeKeys) -> list[int]:
        return self._own(self.run.steps(mode, show_incomplete_steps=True), mode)

    def table(self, mode: ModeKeys, worker: str | None = None) -> StepBlock:
        """With the phases in the order that they run, and the rest of each step as `other`."""
        blocks = (self.run.step_table(mode, each) for each in ([worker] if worker else self.workers))
        block = next((block for block in blocks if len(block.steps)), StepBlock(mode))
        names = sorted(block.phases, key=lambda name: (*_PHASES, name).index(name))
        phases = {name: block.phases[name] for name in names if (block.phases[name] >= 0).any()}
        if len(block.steps):
            rest = block.durations - sum(np.maximum(phases[name], 0) for name in phases if name != OTHER)
            phases[OTHER] = phases.pop(OTHER, np.maximum(rest, 0))
        block.phases = phases
        return block

    def scalars(self, mode: ModeKeys, worker: str | None = None) -> Iterator[tuple[str, Series]]:
        tabled = self.run.step_table(mode, worker).scalars if mode is GLOBAL else {}
        for name in tabled or self.run.scalar_names(mode):
            if name in self._parameters:
                continue
            steps, values = tabled.get(name) or self.run.scalars(name, mode, worker)
            own = (
                np.isin(steps, self._own(steps.tolist(), mode))
                if mode is GLOBAL and not tabled
                else slice(None)
            )
            if len(steps[own]):
                yield name, (steps[own], values[own])

    @cached_property
    def collections(self) -> dict[str, list[str]]:
        """Each collection's members, as far as something was saved of them."""
        collections = self.run.collections()
        return {
            name: [t for t in self._saved if collections[name].matches(t)] for name in sorted(collections)
        }

    @cached_property
    def tensors(self) -> dict[str, list[str]]:
        """Every tensor that is not a scalar, once, under the most telling of its collections."""
        numbers = {*self.run.scalar_names()}.difference(self._parameters)
        numbers.update(name for name in self._saved if name.startswith("scalar/"))
        numbers.update(name for each in NON_HISTOGRAM_COLLECTIONS for name in self.collections.get(each, ()))
        specific = (name for name in self.collections if name not in _CATCH_ALL)
        homes: dict[str, str] = {}
        for collection in dict.fromkeys((*_PARAMETERS, *specific, *_CATCH_ALL)):
            for name in self.collections.get(collection, ()):
                homes.setdefault(name, collection)
        grouped: dict[str, list[str]] = {}
        for name in (*homes, *(name for name in self._saved if name not in homes)):
            if name not in numbers:
                grouped.setdefault(homes.get(name, CollectionKeys.DEFAULT), []).append(name)
        return grouped

    def tensor_steps(self, name: str, mode: ModeKeys) -> list[int]:
        tensor = self.run.tensor(name)
        return self._own(sorted({*tensor.steps(mode, not tensor.sharded), *tensor.summary_steps(mode)}), mode)

    def reads(self, name: str) -> int:
        """How many stored summaries one of this tensor's may take."""
        return len(self.workers) if self.run.tensor(name).sharded else 1

    def has_finite_shards(self, name: str, step: int, mode: ModeKeys) -> bool:
        """Far quicker than merging them."""
        if self.reads(name) > 1 and (step, mode) not in self._non_finite:
            self._non_finite[step, mode] = set(self.run.non_finite_names(step, mode))
        return self.reads(name) > 1 and name not in self._non_finite[step, mode]

    def summary(self, name: str, step: int, mode: ModeKeys, worker: str | None = None) -> Summary | None:
        try:
            return self.run.tensor(name).summary(step, mode, worker)
        except _NOT_THERE:
            return None

    def reductions(self, name: str, step: int, mode: ModeKeys, worker: str | None = None) -> dict[str, float]:
        try:
            stored = self.run.tensor(name).reduction_values(step, mode, worker)
        except _NOT_THERE:
            return {}
        numbers = {
            key: value for key, value in stored.items() if value.size == 1 and value.dtype.kind in "biuf"
        }
        return {f"abs_{op}" if of_abs else op: float(value.item()) for (op, of_abs), value in numbers.items()}

    def shape(self, name: str, step: int, mode: ModeKeys) -> tuple[int, ...] | None:
        try:
            return self.run.tensor(name).shape(step, mode)
        except (*_NOT_THERE, ShapeUnavailableForStep):
            return None

    @cached_property
    def _saved(self) -> list[str]:
        return sorted({*self.run.tensor_names(), *self.run.summary_names()}, key=natural_order)

    @cached_property
    def _parameters(self) -> set[str]:
        """A bias of one element is still no scalar to follow beside the loss."""
        names = {name for collection in _PARAMETERS for name in self.collections.get(collection, ())}
        return {name for name in names if not name.startswith("scalar/")}

    def _own(self, steps: Iterable[int], mode: ModeKeys) -> list[int]:
        if mode is not GLOBAL or not self._named_modes:
            return list(steps)
        return [step for step in steps if self.run.mode(step) is GLOBAL]


def own_work(table: StepBlock) -> Ints:
    """Each step's nanoseconds, without those spent waiting for other ranks."""
    busy: Ints = table.durations - np.maximum(table.phases.get(WAIT, 0), 0)
    return busy


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts `layer.2` before `layer.10`."""
    return [(len(part), part) if i % 2 else (0, part) for i, part in enumerate(re.split(r"([0-9]+)", name))]
