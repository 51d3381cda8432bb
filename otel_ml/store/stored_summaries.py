"""Find the workers' stored summaries. Only their places are kept in memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from otel_ml.collections import ModeKeys
from otel_ml.store import frames, summaries
from otel_ml.store.errors import DamagedData
from otel_ml.store.index import Shape
from otel_ml.store.streams import Cursor, Streams
from otel_ml.store.watch import DAMAGE
from otel_ml.store.wholes import Wholes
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
        self.sharded: set[str] = set()  # The names of which some worker had only a part.
        self._steps: dict[ModeKeys, list[tuple[summaries.Roster, set[int]]]] = {}
        self._wholes: dict[ModeKeys, Wholes] = {}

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

    def parts(self, name: str, step: int, mode: ModeKeys) -> list[tuple[str, Place]]:
        """The workers and summaries that together are of the whole tensor. Empty if any is missing."""
        if mode is not ModeKeys.GLOBAL:
            return self._wholes_in(mode).parts(name, step)
        # Ranks that differ in what else they ran differ in their global steps. The first one's count.
        place = self.find(name, step, mode, None)
        parts = self._wholes_in(place.mode).parts(name, place.mode_step) if place is not None else []
        return parts if parts and parts[0][1].global_step == step else []

    def steps(self, name: str, mode: ModeKeys, worker: str | None = None) -> list[int]:
        """Without a `worker`, those at which the whole tensor can be told."""
        if worker is not None:
            return sorted({step for step, place in self.each(mode, worker) if name in place.roster.rows})
        if name in self.sharded and mode is ModeKeys.GLOBAL:
            wholes = map(self._wholes_in, ModeKeys)
            return sorted(
                {each.parts(name, at)[0][1].global_step for each in wholes for at in each.steps(name)}
            )
        if name in self.sharded:
            return self._wholes_in(mode).steps(name)
        return sorted({step for roster, steps in self.rosters(mode) if name in roster.rows for step in steps})

    def rosters(self, mode: ModeKeys) -> list[tuple[summaries.Roster, set[int]]]:
        """Each with the steps at which some worker had it."""
        if mode not in self._steps:
            found: dict[int, tuple[summaries.Roster, set[int]]] = {}
            for step, place in self.each(mode):
                found.setdefault(id(place.roster), (place.roster, set()))[1].add(step)
            self._steps[mode] = list(found.values())
        return self._steps[mode]

    def each(self, mode: ModeKeys, worker: str | None = None) -> Iterator[tuple[int, Place]]:
        by_worker = self.places[mode]
        for by_step in by_worker.values() if worker is None else [by_worker.get(worker, {})]:
            yield from ((step, place) for step, places in by_step.items() for place in places)

    def load(self, name: str, place: Place) -> Summary:
        return summaries.decode(partial(self._read_part, place), place.roster, name)

    def non_finite(self, step: int, mode: ModeKeys) -> set[str]:
        names = set()
        for place in (place for by_step in self.places[mode].values() for place in by_step.get(step, ())):
            try:
                names.update(summaries.non_finite(partial(self._read_part, place), place.roster))
            except DAMAGE as error:
                self._streams.source.damaged(place.file, error)
        return names

    def _read_part(self, place: Place, start: int, length: int) -> bytes:
        if place.start + start + length > place.end:
            raise DamagedData("a summary does not fit its frame")
        return self._streams.source.folder.read_range(place.file, place.start + start, length)

    def _wholes_in(self, mode: ModeKeys) -> Wholes:
        if mode not in self._wholes:
            self._wholes[mode] = Wholes(
                mode, {each: self.places[mode].get(each, {}) for each in self._streams.workers}
            )
        return self._wholes[mode]

    def _read(self, worker: str) -> None:
        if worker not in self._cursors:
            self._cursors[worker] = Cursor(self._streams, worker, "summaries", frames.SUMMARIES)
        for file, frame in self._cursors[worker].read():
            try:
                place = self._locate(file, frame)
            except DamagedData as error:
                self._streams.source.damaged(file, error)
                continue
            self._steps, self._wholes = {}, {}
            for mode, step in {place.mode: place.mode_step, ModeKeys.GLOBAL: place.global_step}.items():
                self.places[mode].setdefault(worker, {}).setdefault(step, []).append(place)

    def _locate(self, file: str, frame: frames.Frame) -> Place:
        roster = self._rosters.get(frame.description)
        if roster is None:
            roster = self._rosters[frame.description] = summaries.parse_roster(frame.description)
            self.names.update(roster.rows)
            self.sharded.update(roster.shards)
        if len(frame.data) < summaries.STEP.size:
            raise DamagedData("summaries without a step")
        mode_step, global_step, _ = summaries.STEP.unpack_from(frame.data)
        return Place(global_step, frame.mode, mode_step, file, frame.end - len(frame.data), frame.end, roster)
