"""Read the workers' step tables."""

from __future__ import annotations

from collections.abc import Iterator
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
        return outline

    def table(self, worker: str, mode: ModeKeys) -> StepBlock:
        """The worker's steps, sorted. The arrays are the reader's own: copy them before handing them out."""
        kept = self._tables.pop((worker, mode), None)
        cursor, whole = kept or (self._cursor(worker), StepBlock(mode))
        blocks = self._decode(cursor, mode)
        if first := next(blocks, None):
            whole = table.join(mode, chain([whole, first], blocks))
        self._tables[worker, mode] = cursor, whole
        if len(self._tables) > _TABLES_KEPT:
            del self._tables[next(iter(self._tables))]
        return whole

    def _cursor(self, worker: str) -> Cursor:
        return Cursor(self._streams, worker, "steps", frames.STEPS)

    def _decode(self, cursor: Cursor, mode: ModeKeys) -> Iterator[StepBlock]:
        for name, frame in cursor.read():
            try:
                if frame.mode is mode:
                    yield table.decode(frame)
            except DamagedData as error:
                self._streams.source.damaged(name, error)
