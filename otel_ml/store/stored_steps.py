"""Read the workers' step tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from otel_ml.collections import ModeKeys
from otel_ml.store import frames, table
from otel_ml.store.errors import DamagedData
from otel_ml.store.streams import Cursor, Streams
from otel_ml.store.table import StepBlock

# Memory must not grow with the number of ranks.
_TABLES_KEPT = 4


class StoredSteps:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._outlines: dict[str, tuple[Cursor, dict[ModeKeys, set[str]]]] = {}
        self._tables: dict[tuple[str, ModeKeys], tuple[Cursor, StepBlock]] = {}
        self._undecided: dict[str, tuple[int, list[StepBlock]]] = {}  # As of a generation of the streams.

    def outline(self, worker: str) -> dict[ModeKeys, set[str]]:
        """The worker's modes, each with the names of its scalars."""
        if worker not in self._outlines:
            self._outlines[worker] = self._cursor(worker), {}
        cursor, outline = self._outlines[worker]
        for name, frame in cursor.read():
            try:
                _, scalars = table.names(frame)
                outline.setdefault(frame.mode, set()).update(scalars)
            except DamagedData as error:
                self._streams.source.damaged(name, error)
        if undecided := self._read_undecided(worker):
            return outline | {b.mode: outline.get(b.mode, set()).union(b.scalars) for b in undecided}
        return outline

    def table(self, worker: str, mode: ModeKeys) -> StepBlock:
        """The worker's steps, sorted. The arrays are the reader's own: copy them before handing them out."""
        kept = self._tables.pop((worker, mode), None)
        cursor, whole = kept or (self._cursor(worker), StepBlock(mode))
        blocks = self._decode(each for each in cursor.read() if each[1].mode is mode)
        if first := next(blocks, None):
            whole = table.join(mode, chain([whole, first], blocks))
        self._tables[worker, mode] = cursor, whole
        if len(self._tables) > _TABLES_KEPT:
            del self._tables[next(iter(self._tables))]
        last = int(whole.steps[-1]) if len(whole.steps) else -1
        later = [_after(last, block) for block in self._read_undecided(worker) if block.mode is mode]
        return table.join(mode, [whole, *later]) if any(len(block.steps) for block in later) else whole

    def _read_undecided(self, worker: str) -> list[StepBlock]:
        generation = self._streams.generation
        if self._undecided.get(worker, (None,))[0] != generation:
            self._undecided[worker] = generation, list(self._decode(self._streams.undecided(worker)))
        return self._undecided[worker][1]

    def _cursor(self, worker: str) -> Cursor:
        return Cursor(self._streams, worker, "steps", frames.STEPS)

    def _decode(self, found: Iterable[tuple[str, frames.Frame]]) -> Iterator[StepBlock]:
        for name, frame in found:
            try:
                yield table.decode(frame)
            except DamagedData as error:
                self._streams.source.damaged(name, error)


def _after(last: int, block: StepBlock) -> StepBlock:
    """Without the steps that have been decided since."""
    rows = block.steps > last
    columns = ("steps", "global_steps", "starts", "durations", "flags")
    return replace(
        block,
        **{name: getattr(block, name)[rows] for name in columns},
        phases={name: spent[rows] for name, spent in block.phases.items()},
        scalars={name: (at[at > last], values[at > last]) for name, (at, values) in block.scalars.items()},
    )
