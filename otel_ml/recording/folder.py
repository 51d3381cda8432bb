"""What goes to the run folder directly: the step table, and the event files of steps that are due."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from otel_ml._faults import warn_once
from otel_ml.collections import CollectionKeys, as_mode
from otel_ml.recording.catalog import Catalog, Use
from otel_ml.recording.measuring import Due, reductions
from otel_ml.recording.options import Options
from otel_ml.store import layout, share
from otel_ml.store.notes import DROPPED, Note
from otel_ml.store.table import StepBlock, encode
from otel_ml.telemetry.outbox import Outbox
from otel_ml.telemetry.step import LOSS, Step

QUEUE_BYTES = 256 * 2**20  # For raw tensors, and as much again for all else.
PATIENCE = 30.0  # Seconds that the end of a run waits for a disk that has stopped answering.
_LARGE_FILE = 2**24  # A profile, which must not push the steps out of the queue.
_RECORD_BYTES = 1000  # Roughly what a tensor's summary, or a step's row, holds of the queue.


class Folder:
    """Writes on its own thread. Raw tensors are not dropped to keep up: the caller waits for room."""

    def __init__(self, options: Options, catalog: Catalog) -> None:
        settings = options.settings
        self.writer = share.lead(
            options.origin, settings.out_dir, options.working_directory, settings.upload_timeout
        )
        self.writer.limit_size(settings.max_folder_size)
        self.writer.start()
        self.outbox = Outbox(f"the run folder {self.writer.root}", QUEUE_BYTES)
        self.worker = self.writer.member.worker
        self.written = False
        self._catalog = catalog
        self._undecided = b""

    def append(self, block: StepBlock) -> None:
        rows = len(block.steps)
        self.outbox.put(partial(self._append, block), items=rows, size=(rows + 1) * _RECORD_BYTES)

    def write_undecided(self, blocks: Sequence[StepBlock]) -> None:
        """They take the place of the last ones, and count for nothing if they are lost."""
        if (data := b"".join(map(encode, blocks))) != self._undecided:
            self._undecided = data
            name = layout.undecided_file(self.worker)
            self.outbox.put(partial(self.writer.write_file, name, data), items=0, size=len(data))

    def append_notes(self, notes: Sequence[Note]) -> None:
        write = partial(self.writer.append_notes, notes)
        self.outbox.put(write, items=len(notes), size=len(notes) * _RECORD_BYTES)

    def write_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        self.outbox.put(partial(self.writer.write_hyperparameters, dict(hyperparameters)))

    def write_file(self, name: str, data: bytes) -> None:
        write = partial(self.writer.write_file, name, data)
        self.outbox.put(write, size=len(data), precious=len(data) > _LARGE_FILE)

    def place_of(self, name: str) -> str:
        self.writer.attempt_number()  # Until that is claimed, its folder is not known.
        return f"{self.writer.location}/{name}"

    def write_collections(self) -> None:
        if (manager := self._catalog.copy_if_changed()) is not None:
            self.outbox.put(partial(self.writer.write_collections, manager))

    def file(self, step: Step, at: int, due: Due, charge: Callable[[int], None]) -> None:
        """One step's event file: what each collection keeps of its tensors, and the scalars that are due."""
        tensors, shapes, summaries = {}, {}, {}
        reduced: dict[str, dict[str, float]] = {}
        for reading, use in due:
            name = reading.name
            self._catalog.list_member(use, name)
            if reading.summary is not None and use.measured:
                summaries[name] = reading.summary
            if use.raw and reading.raw is not None:
                tensors[name] = reading.raw
            if use.shape or reading.shard:
                shapes[name] = reading.shape
            if use.filed and not (use.from_summary and name in tensors):
                reduced[name] = {**reduced.get(name, {}), **reductions(reading, use)}
        raw = bool(tensors)
        for name, value, uses in self._scalar_tensors(step):
            for use in uses:
                if use.filed and use.schedules[step.mode] in step.due:
                    self._catalog.list_member(use, name)
                    tensors.setdefault(name, value)
        if tensors or reduced or shapes or summaries:
            self.write_collections()  # First, so that a live reader never finds a tensor with no collection.
            place = as_mode(step.mode), step.number, step.global_number, at
            write = partial(
                self.writer.write_step,
                *place,
                tensors=tensors,
                reductions=reduced,
                shapes=shapes,
                summaries=summaries,
                shards={reading.name: reading.shard for reading, _ in due if reading.shard},
                raw=raw,
            )
            size = sum(array.nbytes for array in tensors.values()) + (len(due) + 1) * _RECORD_BYTES
            self.outbox.put(write, size=size, charge=charge, precious=raw)

    def dropped(self) -> dict[str, int]:
        outbox = self.outbox
        return {"files": outbox.dropped, "raw": outbox.precious_dropped, "pruned": self.writer.pruned}

    def close(self, dropped: Callable[[], Mapping[str, int]] = dict) -> None:
        """`dropped` gives the run's losses, which are its last note."""

        def note_losses() -> None:
            if counts := dropped():
                self.writer.append_notes([Note(DROPPED, None, None, time.time_ns(), counts)])

        self.write_undecided([])
        self.outbox.put(note_losses, items=0)
        if moving := self.outbox.wait_while_it_moves(PATIENCE):
            self.outbox.put(self._end, items=0)
            moving = self.outbox.wait_while_it_moves(PATIENCE + self.writer.upload_timeout)
        if not moving:
            warn_once((self, "stuck"), f"{self.outbox.name} does not answer, so what is left is given up")
        self.outbox.close(time.monotonic())

    def _end(self) -> None:
        try:
            self.writer.end()
        except FileNotFoundError:  # It was deleted.
            self.written = False
            raise

    def _append(self, block: StepBlock) -> None:
        self.writer.append_steps(block)
        self.written = True

    def _scalar_tensors(self, step: Step) -> Iterator[tuple[str, Any, tuple[Use, ...]]]:
        """The losses and the user's scalars, under the names and in the shapes that smdebug gives them."""
        returned: dict[str, list[float]] = {}
        for name, value in step.criteria:
            returned.setdefault(name, []).append(value)
        if not returned and LOSS in step.sums and LOSS not in step.saved:
            returned["loss_output_0"] = [step.sums[LOSS]]
        for name, values in returned.items():
            mean = np.array(sum(values) / len(values))
            yield name, mean, self._catalog.route(name, CollectionKeys.LOSSES)
        for name, value in step.saved.items():
            home = CollectionKeys.LOSSES if name == LOSS else CollectionKeys.METRICS
            yield f"scalar/{name}", np.array([value]), self._catalog.route_by_hand(f"scalar/{name}", home)
