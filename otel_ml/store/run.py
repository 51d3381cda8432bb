"""Read a run, ours or smdebug's, live or finished. `Run` answers as smdebug's `Trial` does, and more."""

from __future__ import annotations

import copy
import os
import re
import time
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from otel_ml.collections import Collection, CollectionKeys, ModeKeys, as_mode
from otel_ml.store import attempts, dataframes, scalars, table
from otel_ml.store.errors import NoMoreData, StepUnavailable, TensorUnavailable
from otel_ml.store.locating import find_attempt, open_root
from otel_ml.store.notes import Note, NoteCursor
from otel_ml.store.stored_attempt import Attempt
from otel_ml.store.tensor import GLOBAL, Mode, Tensor

if TYPE_CHECKING:
    import pandas as pd

_POLL_SECONDS = 0.2


class StepState(Enum):
    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


def open_run(
    path: str | os.PathLike[str],
    attempt: int | str | None = None,
    *,
    range_steps: tuple[int | None, int | None] | None = None,
) -> Run:
    """Open the newest attempt in a folder or at an `s3://` address, or the one numbered `attempt`.

    `range_steps` keeps only the tensors of global steps from its first number up to its second.
    """
    if isinstance(attempt, str):
        if not attempt.strip().isdecimal():
            raise ValueError(f"attempt must be a number, such as 2, not {attempt!r}")
        attempt = int(attempt)
    return Run(path, attempt, None, range_steps or (None, None))


def create_trial(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    range_steps: tuple[int | None, int | None] | None = None,
    **ignored: object,
) -> Run:
    """`open_run` as smdebug spells it, for the newest attempt. smdebug's tuning arguments do nothing."""
    if unknown := ignored.keys() - {"cache", "check", "index_mode", "parallel", "output_dir"}:
        raise TypeError(f"create_trial() got an unexpected keyword argument {min(unknown)!r}")
    return Run(path, None, name, range_steps or (None, None))


class Run:
    """One attempt of a run. It reads only what it is asked for, and follows the run while that is live.

    A step number counts in `mode`. In the default one, GLOBAL, all modes' steps are numbered together.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        attempt: int | None = None,
        name: str | None = None,
        range_steps: tuple[int | None, int | None] = (None, None),
    ) -> None:
        self._root = open_root(path)
        self.attempt = find_attempt(self._root, attempt)
        self._stored = Attempt(attempts.folder_of(self._root, self.attempt), range_steps)
        self.path = self._stored.source.folder.path
        self.name = name or os.path.basename(self._root.path)
        self.run_id = self._stored.run_id() or os.path.basename(self._root.path)

    def __repr__(self) -> str:
        return f"<Run {self.run_id!r} at {self.path}>"

    def _repr_html_(self) -> str | None:
        """The report, for a notebook. It lies in a higher layer, so it is reached by entry point."""
        from importlib.metadata import entry_points

        for display in entry_points(group="otel_ml.display", name="html"):
            return str(display.load()(self._root.path, self.attempt))
        return None

    # The run as a whole

    @property
    def finished(self) -> bool:
        return self._stored.source.has_ended()

    loaded_all_steps = finished

    @property
    def num_workers(self) -> int:
        return self._stored.num_workers

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return self._stored.hyperparameters()

    @property
    def dynamic_refresh(self) -> bool:
        """Set it to False to hold a live run still between calls of `refresh`."""
        return self._stored.source.refreshing

    @dynamic_refresh.setter
    def dynamic_refresh(self, value: bool) -> None:
        self._stored.source.refreshing = value

    def refresh(self) -> None:
        """Look for new data now."""
        self._stored.refresh()

    refresh_data = refresh

    def damaged_files(self) -> list[str]:
        """Those met so far, of which only what is whole was read."""
        return sorted(self._stored.source.damaged_files)

    def attempts(self) -> list[int]:
        return attempts.find(self._root)

    def workers(self) -> list[str]:
        return self._stored.workers()

    def modes(self) -> list[ModeKeys]:
        """The modes that have steps. As with smdebug, tensors that were saved in no mode add none."""
        stored = self._stored
        indexed, summarised = stored.catalog.refresh().entries, stored.summaries.refresh().places
        found = {mode for mode in ModeKeys if mode is not GLOBAL and (indexed[mode] or summarised[mode])}
        found.update(mode for worker in stored.streams.workers for mode in stored.steps.outline(worker))
        return [mode for mode in ModeKeys if mode in found]

    # Steps

    def steps(self, mode: Mode = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        """The steps at which tensors were saved. `step_table` has all the others too."""
        return self._stored.catalog.refresh().steps(as_mode(mode), show_incomplete_steps)

    def step_table(self, mode: Mode = ModeKeys.TRAIN, worker: str | None = None) -> table.StepBlock:
        """The steps that ran in `mode`, sorted: the worker's, or else those of the first worker with any."""
        mode, stored = as_mode(mode), self._stored
        workers = stored.streams.refresh().workers
        stored.check_worker(worker)
        blocks = (
            stored.steps.table(candidate, mode) for candidate in (workers if worker is None else [worker])
        )
        return copy.deepcopy(next((b for b in blocks if len(b.steps) or b.scalars), table.StepBlock(mode)))

    def mode_modestep(self, global_step: int) -> tuple[ModeKeys, int] | tuple[None, None]:
        stored = self._stored
        if entry := stored.catalog.find(global_step, GLOBAL):
            return entry.mode, entry.mode_step
        for worker in stored.streams.refresh().workers[:1]:
            for block in (stored.steps.table(worker, mode) for mode in stored.steps.outline(worker)):
                for row in np.flatnonzero(block.global_steps == global_step):
                    return block.mode, int(block.steps[row])
        return None, None

    def mode(self, global_step: int) -> ModeKeys | None:
        return self.mode_modestep(global_step)[0]

    def mode_step(self, global_step: int) -> int | None:
        return self.mode_modestep(global_step)[1]

    def global_step(self, mode: Mode, mode_step: int) -> int | None:
        mode, stored = as_mode(mode), self._stored
        if mode is GLOBAL:
            return mode_step
        if entry := stored.catalog.find(mode_step, mode):
            return entry.global_step
        for worker in stored.streams.refresh().workers[:1]:
            block = stored.steps.table(worker, mode)
            for row in np.flatnonzero(block.steps == mode_step):
                return int(block.global_steps[row])
        return None

    def has_passed_step(self, step: int, mode: Mode = GLOBAL) -> StepState:
        mode, catalog = as_mode(mode), self._stored.catalog.refresh()
        if not catalog.has_passed(step, mode):
            return StepState.NOT_YET_AVAILABLE
        return StepState.AVAILABLE if any(catalog.at(step, mode)) else StepState.UNAVAILABLE

    def wait_for_steps(self, required_steps: Iterable[int], mode: Mode = GLOBAL) -> None:
        """Wait until they are saved. Raises StepUnavailable for one that was passed over, or NoMoreData."""
        mode = as_mode(mode)
        for step in required_steps:
            while (state := self.has_passed_step(step, mode)) is StepState.NOT_YET_AVAILABLE:
                time.sleep(_POLL_SECONDS)
                if not self.dynamic_refresh:
                    self.refresh()
            if state is StepState.UNAVAILABLE:
                last = max(self.steps(mode), default=-1)
                raise NoMoreData(step, mode, last) if step > last else StepUnavailable(step, mode)

    # Tensors

    def tensor(self, tname: str) -> Tensor:
        """One of `tensor_names` or `summary_names`."""
        if not (self.has_tensor(tname) or tname in self._stored.summaries.refresh().names):
            raise TensorUnavailable(tname)
        return Tensor(tname, self, self._stored)

    def has_tensor(self, tname: str) -> bool:
        catalog = self._stored.catalog
        return tname in catalog.names or tname in catalog.refresh().names

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: Mode = GLOBAL,
        regex: str | Iterable[str] | None = None,
        collection: Collection | str | None = None,
    ) -> list[str]:
        """The tensors with a value, a reduction or a shape: those that smdebug sees too."""
        mode, catalog = as_mode(mode), self._stored.catalog.refresh()
        slots = catalog.slots(mode) if step is None else {e.contents.slots for e in catalog.at(step, mode)}
        return self._select({name for each in slots for name in each.names}, regex, collection)

    def summary_names(
        self,
        *,
        mode: Mode = GLOBAL,
        regex: str | Iterable[str] | None = None,
        collection: Collection | str | None = None,
    ) -> list[str]:
        """The tensors with a stored summary, or a value to make one from."""
        mode = as_mode(mode)
        rosters = self._stored.summaries.refresh().rosters(mode)
        names = {name for roster, _ in rosters for name in roster.rows}
        names.update(name for slots in self._stored.catalog.refresh().slots(mode) for name in slots.values)
        return self._select(names, regex, collection)

    def non_finite_names(self, step: int, mode: Mode = GLOBAL) -> list[str]:
        """The tensors whose stored summary counts a NaN or an infinity, on any worker. No shard is merged."""
        return sorted(self._stored.summaries.refresh().non_finite(step, as_mode(mode)))

    def collections(self) -> dict[str, Collection]:
        """Each with the members that its file lists, and the saved tensors that its regexes find."""
        return {name: self.collection(name) for name in self._stored.collections()}

    def collection(self, coll_name: str) -> Collection:
        collection = copy.deepcopy(self._stored.collections().get(coll_name) or Collection(coll_name))
        collection.tensor_names.update(filter(collection.matches, self._stored.catalog.refresh().names))
        return collection

    def inputs(self, step: int, mode: Mode = GLOBAL) -> list[NDArray[Any]]:
        return self._values_of(CollectionKeys.INPUTS, step, mode)

    def labels(self, step: int, mode: Mode = GLOBAL) -> list[NDArray[Any]]:
        return self._values_of(CollectionKeys.LABELS, step, mode)

    def predictions(self, step: int, mode: Mode = GLOBAL) -> list[NDArray[Any]]:
        return self._values_of(CollectionKeys.PREDICTIONS, step, mode)

    # Scalars

    def scalars(self, name: str, mode: Mode = ModeKeys.TRAIN, worker: str | None = None) -> table.Series:
        """Arrays of steps and values, empty if there are none. Without a `worker`, the first with any."""
        return scalars.series(self, self._stored, name, as_mode(mode), worker)

    def scalar_names(self, mode: Mode | None = None) -> list[str]:
        return scalars.names(self, self._stored, None if mode is None else as_mode(mode))

    def notes(self, kind: str | None = None, worker: str | None = None) -> Iterator[Note]:
        """What was noted beside the steps, such as stalls and findings, worker by worker."""
        streams = self._stored.streams.refresh()
        self._stored.check_worker(worker)
        for candidate in streams.workers if worker is None else [worker]:
            yield from (note for note in NoteCursor(streams, candidate).read() if kind in (None, note.kind))

    # OpenTelemetry

    def otlp(
        self, signal: Literal["spans", "metrics"], worker: str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Each stored export request as OTLP JSON, worker by worker."""
        streams = self._stored.streams.refresh()
        self._stored.check_worker(worker)
        for candidate in streams.workers if worker is None else [worker]:
            yield from streams.documents(candidate, signal, dict)

    # pandas. Each covers every mode and worker unless it is given one.

    def steps_frame(self, mode: Mode | None = None, worker: str | None = None) -> pd.DataFrame:
        """Each step's start, and its duration and phases in seconds."""
        return dataframes.steps(self, *self._scope(mode, worker))

    def scalars_frame(self, mode: Mode | None = None, worker: str | None = None) -> pd.DataFrame:
        return dataframes.scalars(self, *self._scope(mode, worker))

    def summaries_frame(
        self,
        mode: Mode | None = None,
        worker: str | None = None,
        *,
        collection: Collection | str | None = None,
    ) -> pd.DataFrame:
        return dataframes.summaries(
            self, self.summary_names(collection=collection), *self._scope(mode, worker)
        )

    def _scope(self, mode: Mode | None, worker: str | None) -> tuple[list[ModeKeys], list[str]]:
        self._stored.check_worker(worker)
        modes = self.modes() or [GLOBAL] if mode is None else [as_mode(mode)]
        return modes, self.workers() if worker is None else [worker]

    def _select(
        self, names: set[str], regex: str | Iterable[str] | None, collection: Collection | str | None
    ) -> list[str]:
        if regex is not None and collection is not None:
            raise ValueError("give either regex or collection, not both")
        if regex is not None:
            patterns = [re.compile(pattern) for pattern in ([regex] if isinstance(regex, str) else regex)]
            return sorted(name for name in names if any(pattern.search(name) for pattern in patterns))
        if isinstance(collection, str):
            collection = self._stored.collections().get(collection) or Collection(collection)
        return sorted(names if collection is None else filter(collection.matches, names))

    def _values_of(self, collection: str, step: int, mode: Mode) -> list[NDArray[Any]]:
        names = self.tensor_names(step=step, mode=mode, collection=collection)
        return [self.tensor(name).value(step, mode) for name in names]
