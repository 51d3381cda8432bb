"""One tensor of a stored run, through its steps."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from otel_ml.collections import ModeKeys, as_mode
from otel_ml.store import event_parser, wholes
from otel_ml.store.catalog import Entry
from otel_ml.store.errors import (
    RunError,
    ShapeUnavailableForStep,
    StepNotYetAvailable,
    StepUnavailable,
    TensorDamaged,
    TensorUnavailableForStep,
)
from otel_ml.store.stored_attempt import Attempt
from otel_ml.store.stored_summaries import Place
from otel_ml.store.watch import DAMAGE
from otel_ml.tensors import Summary, merge, reduce, summarize
from otel_ml.tensors.shards import Shard

if TYPE_CHECKING:
    from otel_ml.store.run import Run

Mode = ModeKeys | str
GLOBAL = ModeKeys.GLOBAL
T = TypeVar("T")


class Tensor:
    """Step numbers count in `mode`. Without a `worker`, the first that saved what is asked for answers.

    Of a tensor that is `sharded`, a worker has only its own part, and without one the answer is of the whole.
    """

    def __init__(self, name: str, trial: Run, attempt: Attempt) -> None:
        self.name, self.trial = name, trial
        self._attempt, self._catalog = attempt, attempt.catalog

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} of {self.trial.path}>"

    @property
    def sharded(self) -> bool:
        summaries = self._attempt.summaries
        if self.name not in summaries.names and self._attempt.num_workers > 1:
            summaries.refresh()
        return self.name in summaries.sharded

    def steps(self, mode: Mode = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        """The steps with a value, a reduction or a shape; if there never was one, those with a summary."""
        if self.name not in self._catalog.refresh().names or (self.sharded and not show_incomplete_steps):
            return self.summary_steps(mode)
        return self._catalog.steps(as_mode(mode), show_incomplete_steps, self.name)

    def summary_steps(self, mode: Mode = GLOBAL, worker: str | None = None) -> list[int]:
        """The steps at which `summary` answers."""
        mode = as_mode(mode)
        steps = set(self._attempt.summaries.refresh().steps(self.name, mode, worker))
        if worker is not None:
            entries = self._catalog.refresh().entries[mode].get(worker, {})
            steps.update(step for step, entry in entries.items() if self.name in entry.contents.slots.values)
        elif not self.sharded:
            by_slots = self._catalog.refresh().steps_by_slots(mode, incomplete_too=True)
            steps.update(*(by_slots[slots] for slots in by_slots if self.name in slots.values))
        return sorted(steps)

    def prev_steps(self, step: int, n: int | None = None, mode: Mode = GLOBAL) -> list[int]:
        """The last `n` steps up to and including `step`, or all of them."""
        steps = self.steps(mode)
        return steps[: bisect.bisect_right(steps, step)][-(n or 0) :]

    def workers(self, step_num: int, mode: Mode = GLOBAL) -> list[str]:
        mode = as_mode(mode)
        summaries = self._attempt.summaries.refresh()
        workers = [
            worker
            for worker in self._attempt.workers()
            if any(
                self.name in entry.contents.slots.names for entry in self._catalog.at(step_num, mode, worker)
            )
            or summaries.find(self.name, step_num, mode, worker)
        ]
        if not workers:
            raise TensorUnavailableForStep(self.name, step_num, mode)
        return workers

    def value(self, step_num: int, mode: Mode = GLOBAL, worker: str | None = None) -> NDArray[Any]:
        return self._ask(self._value, step_num, mode, worker)

    def values(self, mode: Mode = GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        """The value at each step that has one. Damaged records are left out, with a warning."""
        mode = as_mode(mode)
        steps, found = self.steps(mode), {}
        for step in steps:
            with contextlib.suppress(TensorDamaged):
                found[step] = self._value(step, mode, worker)
        values = {step: value for step, value in found.items() if value is not None}
        if found and not values:
            raise self._why_missing(next(iter(found)), mode, worker)
        return values

    def shape(self, step_num: int, mode: Mode = GLOBAL, worker: str | None = None) -> tuple[int, ...]:
        try:
            return self._ask(self._shape, step_num, mode, worker)
        except TensorUnavailableForStep as error:
            if error.has_reductions:
                raise ShapeUnavailableForStep(self.name, step_num, error.mode) from None
            raise

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: Mode = GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> Any:
        """The stored reduction, or else one computed from the value. Norms are elementwise."""
        op = reduction_name.removesuffix("_norm")
        op = f"abs_{op.removeprefix('abs_')}" if abs else op

        def find(step: int, mode: ModeKeys, worker: str | None) -> Any:
            if worker is None and self.sharded:
                return self._whole_reductions(step, mode, [op]).get(op)
            for entry in self._catalog.at(step, mode, worker):
                slot = entry.contents.slots.reductions.get(self.name, {}).get(op)
                if slot is not None:
                    return self._read(entry, slot, step, mode)
            value = self._value(step, mode, worker)
            return None if value is None else np.float64(reduce(value, [op])[op])

        return self._ask(find, step_num, mode, worker)

    def reduction_values(
        self, step_num: int, mode: Mode = GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], NDArray[Any]]:
        """The stored reductions, by name and whether they are of absolute values."""
        return self._ask(self._reductions, step_num, mode, worker)

    def summary(self, step: int, mode: Mode = GLOBAL, worker: str | None = None) -> Summary:
        """The stored summary, or else that of the value."""
        return self._ask(self._summary, step, mode, worker)

    def _ask(
        self, find: Callable[[int, ModeKeys, str | None], T | None], step: int, mode: Mode, worker: str | None
    ) -> T:
        """What is known already costs no look at the folder."""
        mode = as_mode(mode)
        found = find(step, mode, worker)
        if found is None:
            self._catalog.refresh()
            self._attempt.summaries.refresh()
            found = find(step, mode, worker)
        if found is None:
            raise self._why_missing(step, mode, worker)
        return found

    def _why_missing(self, step: int, mode: ModeKeys, worker: str | None) -> RunError:
        self._attempt.check_worker(worker)
        summaries = self._attempt.summaries
        if worker is None and self.sharded and summaries.find(self.name, step, mode, None):
            whole = summaries.parts(self.name, step, mode)
            if not whole or not all(map(wholes.is_block, self._shards(whole))):
                return wholes.ShardsUnavailable(self.name, step, mode)
        entries = list(self._catalog.at(step, mode, worker))
        if any(self.name in entry.contents.slots.names for entry in entries):
            reduced = any(self.name in entry.contents.slots.reductions for entry in entries)
            return TensorUnavailableForStep(self.name, step, mode, reduced)
        if self._attempt.summaries.find(self.name, step, mode, worker):
            return TensorUnavailableForStep(self.name, step, mode)
        if not self._catalog.has_passed(step, mode):
            return StepNotYetAvailable(step, mode)
        if any(self._catalog.at(step, mode)):
            return TensorUnavailableForStep(self.name, step, mode)
        return StepUnavailable(step, mode)

    def _value(self, step: int, mode: ModeKeys, worker: str | None) -> NDArray[Any] | None:
        if worker is None and self.sharded:
            parts = self._attempt.summaries.parts(self.name, step, mode)
            values = (self._value(place.mode_step, place.mode, each) for each, place in parts)
            return wholes.assemble(self._shards(parts), values)
        for entry in self._catalog.at(step, mode, worker):
            slots, _, shapes = entry.contents
            if self.name in slots.values:
                return self._read(entry, slots.values[self.name], step, mode)
            if 0 in shapes.get(self.name, ()):
                with contextlib.suppress(ValueError):  # Its other sizes may be too large.
                    return np.empty(shapes[self.name], np.float32)
        return None

    def _shape(self, step: int, mode: ModeKeys, worker: str | None) -> tuple[int, ...] | None:
        if worker is None and self.sharded:
            place = self._attempt.summaries.find(self.name, step, mode, None)
            if place is not None and self.name in place.roster.shards:
                return place.roster.shards[self.name].whole
        for entry in self._catalog.at(step, mode, worker):
            if self.name in entry.contents.shapes:
                return entry.contents.shapes[self.name]
        if (value := self._value(step, mode, worker)) is not None:
            return value.shape
        place = self._attempt.summaries.find(self.name, step, mode, worker)
        return None if place is None else place.shape(self.name)

    def _reductions(
        self, step: int, mode: ModeKeys, worker: str | None
    ) -> dict[tuple[str, bool], NDArray[Any]] | None:
        entries = [e for e in self._catalog.at(step, mode, worker) if self.name in e.contents.slots.names]
        if worker is None and self.sharded:
            if not self._attempt.summaries.parts(self.name, step, mode):
                return None
            stored = entries[0].contents.slots.reductions.get(self.name, {}) if entries else {}
            found = self._whole_reductions(step, mode, list(stored))
            return {(op.removeprefix("abs_"), op.startswith("abs_")): np.array(found[op]) for op in found}
        for entry in entries:
            values = {}
            for op, slot in entry.contents.slots.reductions.get(self.name, {}).items():
                with contextlib.suppress(TensorDamaged):
                    values[op.removeprefix("abs_"), op.startswith("abs_")] = self._read(
                        entry, slot, step, mode
                    )
            if values:
                return values
        return {} if entries or self._attempt.summaries.find(self.name, step, mode, worker) else None

    def _summary(self, step: int, mode: ModeKeys, worker: str | None) -> Summary | None:
        summaries = self._attempt.summaries
        if worker is None and self.sharded:
            parts = [self._load(place, step, mode) for _, place in summaries.parts(self.name, step, mode)]
            return merge(parts) if parts else None
        where = self.name, step, mode, worker
        place = summaries.find(*where) or summaries.refresh().find(*where)
        if place is None:
            value = self._value(step, mode, worker)
            return None if value is None or value.dtype.kind == "U" else summarize(value)
        return self._load(place, step, mode)

    def _shards(self, parts: list[tuple[str, Place]]) -> list[Shard | None]:
        return [place.roster.shards.get(self.name) for _, place in parts]

    def _whole_reductions(self, step: int, mode: ModeKeys, ops: list[str]) -> dict[str, np.float64]:
        """Those that can be had: from the values, or the shards' own reductions, or else the summary."""
        parts = self._attempt.summaries.parts(self.name, step, mode)
        if (value := self._value(step, mode, None)) is not None:
            return {op: np.float64(number) for op, number in reduce(value, ops).items()}
        if (summary := self._summary(step, mode, None)) is None:
            return {}
        asked = parts if set(ops) - set(wholes.FROM_SUMMARY) else []
        stored = [
            (size, self._reductions(place.mode_step, place.mode, each) or {})
            for each, place in asked
            if (size := math.prod(place.shape(self.name) or ()))
        ]
        found = {op: wholes.reduction(op, stored, summary) for op in ops}
        return {op: np.float64(number) for op, number in found.items() if number is not None}

    def _load(self, place: Place, step: int, mode: ModeKeys) -> Summary:
        try:
            return self._attempt.summaries.load(self.name, place)
        except DAMAGE as error:
            self._attempt.source.damaged(place.file, error)
            raise TensorDamaged(self.name, step, mode) from error

    def _read(self, entry: Entry, slot: int, step: int, mode: ModeKeys) -> NDArray[Any]:
        slots, spans, _ = entry.contents
        source = self._attempt.source
        try:
            record = source.folder.read_range(entry.event_file, spans[2 * slot], spans[2 * slot + 1])
            return event_parser.parse_data(record, slots.records[slot])
        except DAMAGE as error:
            source.damaged(entry.event_file, error)
            raise TensorDamaged(self.name, step, mode) from error
