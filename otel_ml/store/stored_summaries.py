"""Find the workers' stored summaries. Only their places are kept in memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from otel_ml.collections import ModeKeys
from otel_ml.store import frames, summaries
from otel_ml.store.errors import DamagedData
from otel_ml.store.index import Shape
from otel_ml.store.streams import Cursor, Streams
from otel_ml.tensors import Summary


class Place(NamedTuple):
    """Where a frame's data lies."""

    global_step: int
    mode: ModeKeys
    mode_step: int
    file: str
    start: int
    end: int
    roster: summaries.Roster

    def shape(self, name: str) -> Shape | None:
        return self.roster.shapes[self.roster.rows[name]]


class StoredSummaries:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._generation = 0
        self._cursors: dict[str, Cursor] = {}
        self._rosters: dict[bytes, summaries.Roster] = {}
        # By mode, worker and step. GLOBAL has every frame, at its global step.
        self.places: dict[ModeKeys, dict[str, dict[int, list[Place]]]] = {mode: {} for mode in ModeKeys}
        self.names: set[str] = set()

    def refresh(self) -> StoredSummaries:
        streams = self._streams.refresh()
        if self._generation != streams.generation:
            for worker in streams.workers:
                self._read(worker)
            self._generation = streams.generation
        return self

    def find(self, name: str, step: int, mode: ModeKeys, worker: str | None) -> Place | None:
        """The worker's latest summary at that step, or else that of the first worker with one."""
        by_worker = self.places[mode]
        for candidate in self._streams.workers if worker is None else [worker]:
            for place in reversed(by_worker.get(candidate, {}).get(step, ())):
                if name in place.roster.rows:
                    return place
        return None

    def steps(self, name: str, mode: ModeKeys, worker: str | None = None) -> list[int]:
        return sorted({step for step, place in self.each(mode, worker) if name in place.roster.rows})

    def each(self, mode: ModeKeys, worker: str | None = None) -> Iterator[tuple[int, Place]]:
        for candidate, by_step in self.places[mode].items():
            if worker in (None, candidate):
                yield from ((step, place) for step, places in by_step.items() for place in places)

    def load(self, name: str, place: Place) -> Summary:
        def read(start: int, length: int) -> bytes:
            if place.start + start + length > place.end:
                raise DamagedData("a summary does not fit its frame")
            return self._streams.source.folder.read_range(place.file, place.start + start, length)

        return summaries.decode(read, place.roster, name)

    def _read(self, worker: str) -> None:
        if worker not in self._cursors:
            self._cursors[worker] = Cursor(self._streams, worker, "summaries", frames.SUMMARIES)
        for file, frame in self._cursors[worker].read():
            try:
                place = self._locate(file, frame)
            except DamagedData as error:
                self._streams.source.damaged(file, error)
                continue
            for mode, step in {place.mode: place.mode_step, ModeKeys.GLOBAL: place.global_step}.items():
                self.places[mode].setdefault(worker, {}).setdefault(step, []).append(place)

    def _locate(self, file: str, frame: frames.Frame) -> Place:
        roster = self._rosters.get(frame.description)
        if roster is None:
            roster = self._rosters[frame.description] = summaries.parse_roster(frame.description)
            self.names.update(roster.rows)
        if len(frame.data) < summaries.STEP.size:
            raise DamagedData("summaries without a step")
        mode_step, global_step, _ = summaries.STEP.unpack_from(frame.data)
        return Place(global_step, frame.mode, mode_step, file, frame.end - len(frame.data), frame.end, roster)
