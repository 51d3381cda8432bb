"""Read the workers' step tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain

from otel_ml.collections import ModeKeys
from otel_ml.store import frames, table
from otel_ml.store.errors import DamagedData
from otel_ml.store.streams import Cursor, Streams
from otel_ml.store.table import StepBlock

# Memory must not grow with the number of ranks.
_TABLES_KEPT = 4


class StepCursor:
    """A place in one worker's steps, of one mode or of all. `on_read` is told the bytes of each block."""

    def __init__(
        self,
        streams: Streams,
        worker: str,
        mode: ModeKeys | None = None,
        on_read: Callable[[int], object] = int,
    ) -> None:
        self._streams, self._worker, self._mode, self._on_read = streams, worker, mode, on_read
        self._cursor = Cursor(streams, worker, "steps", frames.STEPS)
        self._last: dict[ModeKeys, int] = {}

    def read(self) -> Iterator[StepBlock]:
        """The blocks not yet read, in the order of writing."""
        for block in self._decode(self._cursor.read()):
            self._last[block.mode] = int(block.steps.max(initial=self._last.get(block.mode, -1)))
            yield block

    def undecided(self) -> list[StepBlock]:
        """What the process still held, past the steps that `read` gave. If it lives, these may yet change."""
        held = self._decode(self._streams.undecided(self._worker))
        later = (_after(self._last.get(block.mode, -1), block) for block in held)
        return [block for block in later if len(block.steps)]

    def _decode(self, found: Iterable[tuple[str, frames.Frame]]) -> Iterator[StepBlock]:
        for name, frame in found:
            if self._mode in (None, frame.mode):
                self._on_read(len(frame.description) + len(frame.data))
                try:
                    yield table.decode(frame)
                except DamagedData as error:
                    self._streams.source.damaged(name, error)


class StoredSteps:
    """Whole tables, with their undecided steps."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._outlines: dict[str, tuple[Cursor, dict[ModeKeys, set[str]]]] = {}
        self._tables: dict[tuple[str, ModeKeys], tuple[StepCursor, StepBlock]] = {}

    def outline(self, worker: str) -> dict[ModeKeys, set[str]]:
        """The worker's modes, each with the names of its scalars."""
        if worker not in self._outlines:
            self._outlines[worker] = Cursor(self._streams, worker, "steps", frames.STEPS), {}
        cursor, outline = self._outlines[worker]
        self._add_names(outline, cursor.read())
        if undecided := self._streams.undecided(worker):
            outline = {mode: set(names) for mode, names in outline.items()}
            self._add_names(outline, undecided)
        return outline

    def table(self, worker: str, mode: ModeKeys) -> StepBlock:
        """The worker's steps, sorted. The arrays are the reader's own: copy them before handing them out."""
        kept = self._tables.pop((worker, mode), None)
        cursor, whole = kept or (StepCursor(self._streams, worker, mode), StepBlock(mode))
        blocks = cursor.read()
        if first := next(blocks, None):
            whole = table.join(mode, chain([whole, first], blocks))
        self._tables[worker, mode] = cursor, whole
        if len(self._tables) > _TABLES_KEPT:
            del self._tables[next(iter(self._tables))]
        later = cursor.undecided()
        return table.join(mode, [whole, *later]) if later else whole

    def _add_names(
        self, outline: dict[ModeKeys, set[str]], found: Iterable[tuple[str, frames.Frame]]
    ) -> None:
        for name, frame in found:
            try:
                _, scalars = table.names(frame)
                outline.setdefault(frame.mode, set()).update(scalars)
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
