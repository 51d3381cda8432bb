"""What a run's index files say, held compactly: steps that saved the same things share one description."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from otel_ml.collections import ModeKeys
from otel_ml.store import event_parser, index, layout
from otel_ml.store.errors import DamagedData
from otel_ml.store.events import REDUCTION_PREFIX
from otel_ml.store.limits import MAX_JSON_BYTES, MAX_STEP, load_json
from otel_ml.store.watch import DAMAGE, Listing, Source
from otel_ml.store.window import Window

_AFTER_META = b'}, "tensor_payload": '


class Slots:
    """Which of a step's records is each tensor's value, and which are its reductions."""

    def __init__(self, records: tuple[str, ...], shaped: tuple[str, ...]) -> None:
        self.records = records
        self.values: dict[str, int] = {}
        self.reductions: dict[str, dict[str, int]] = {}
        for slot, name in enumerate(records):
            op, _, tensor = name.removeprefix(REDUCTION_PREFIX).partition("/")
            if name.startswith(REDUCTION_PREFIX) and tensor:
                self.reductions.setdefault(tensor, {})[op] = slot
            else:
                self.values[name] = slot
        self.names = frozenset(chain(self.values, self.reductions, shaped))


class Contents(NamedTuple):
    slots: Slots
    spans: array[int]  # Each slot's offset, then its size.
    shapes: dict[str, index.Shape]


class Entry(NamedTuple):
    """One worker's index for one step."""

    global_step: int
    mode: ModeKeys
    mode_step: int
    event_file: str
    contents: Contents


class Catalog:
    def __init__(self, source: Source, num_workers: int, range_steps: tuple[int | None, int | None]) -> None:
        self._source = source
        self._listing = Listing(source, layout.INDEX, depth=2)
        self._num_workers = num_workers
        self._range = range(range_steps[0] or 0, MAX_STEP + 1 if range_steps[1] is None else range_steps[1])
        self._sizes: dict[str, int] = {}
        self._slots: dict[tuple[tuple[str, ...], tuple[str, ...]], Slots] = {}
        self._contents: dict[bytes, Contents] = {}
        self._last_complete = -1
        self._last_steps: dict[ModeKeys, int] = {}
        self._steps: dict[tuple[ModeKeys, bool], dict[Slots, set[int]]] = {}
        # By mode, worker and step. GLOBAL has every entry, at its global step.
        self.entries: dict[ModeKeys, dict[str, dict[int, Entry]]] = {mode: {} for mode in ModeKeys}
        self.names: set[str] = set()

    @property
    def final(self) -> bool:
        return self._listing.final

    def refresh(self, force: bool = False) -> Catalog:
        self._listing.update(self._take, force)
        return self

    def at(self, step: int, mode: ModeKeys, worker: str | None = None) -> Iterator[Entry]:
        """One step's entries: the worker's, or else every worker's in order."""
        by_worker = self.entries[mode]
        for entries in by_worker.values() if worker is None else [by_worker.get(worker, {})]:
            if step in entries:
                yield entries[step]

    def find(self, step: int, mode: ModeKeys) -> Entry | None:
        """Any worker's entry for the step. One that is known already costs no look at the folder."""
        return next(self.at(step, mode), None) or next(self.refresh().at(step, mode), None)

    def steps(self, mode: ModeKeys, incomplete_too: bool = False, name: str | None = None) -> list[int]:
        by_slots = self.steps_by_slots(mode, incomplete_too)
        return sorted(
            set().union(*(by_slots[each] for each in by_slots if name is None or name in each.names))
        )

    def steps_by_slots(self, mode: ModeKeys, incomplete_too: bool) -> dict[Slots, set[int]]:
        """Of all workers together, so that a question about one tensor need not go through each."""
        key = mode, incomplete_too or self.final
        if key not in self._steps:
            found: dict[Slots, set[int]] = {}
            for worker, entries in self.entries[mode].items():
                last = MAX_STEP if key[1] or layout.host_of(worker) else self._last_complete
                for step, entry in entries.items():
                    if entry.global_step <= last:
                        found.setdefault(entry.contents.slots, set()).add(step)
            self._steps[key] = found
        return self._steps[key]

    def has_passed(self, step: int, mode: ModeKeys) -> bool:
        """Whether all that the step will ever hold is here."""
        if not self.final and mode not in self._last_steps:
            self._last_steps[mode] = max(self.steps(mode), default=-1)
        return self.final or step <= self._last_steps[mode]

    def slots(self, mode: ModeKeys) -> set[Slots]:
        if mode is ModeKeys.GLOBAL:
            return set(self._slots.values())
        return set(self.steps_by_slots(mode, incomplete_too=True))

    def _take(self, files: dict[str, int]) -> None:
        changed = sorted(name for name, size in files.items() if self._sizes.get(name) != size)
        matches = filter(None, map(layout.INDEX_FILE.fullmatch, changed))
        wanted = [(match[0], int(match[1]), match[2]) for match in matches if int(match[1]) in self._range]
        texts = self._source.folder.read_each(
            [f"{layout.INDEX}/{name}" for name, _, _ in wanted], MAX_JSON_BYTES
        )
        try:
            for (name, step, worker), text in zip(wanted, texts, strict=True):
                self._add(f"{layout.INDEX}/{name}", step, worker, text)
                self._sizes[name] = files[name]
        finally:
            if wanted:
                self._sort_workers_and_find_last_complete()

    def _add(self, name: str, step: int, worker: str, text: bytes | Exception) -> None:
        try:
            if isinstance(text, Exception):
                raise text
            meta, contents = self._parse(text)
        except DAMAGE as error:
            self._source.damaged(name, error)
            rebuilt = self._rebuild(layout.event_file(step, worker))
            if rebuilt is None:
                return
            meta, contents = rebuilt
        entry = Entry(step, meta.mode, meta.mode_step, meta.event_file, contents)
        worker = layout.decode_worker(worker)
        self.entries[ModeKeys.GLOBAL].setdefault(worker, {})[step] = entry
        if meta.mode is not ModeKeys.GLOBAL:
            self.entries[meta.mode].setdefault(worker, {})[meta.mode_step] = entry

    def _parse(self, text: bytes) -> tuple[index.Meta, Contents]:
        """Most indexes differ from the one before only in their meta, so the rest is parsed once."""
        start, found, rest = text.partition(_AFTER_META)
        key = hashlib.sha256(rest).digest()
        if key in self._contents:
            try:
                return index.parse_meta(load_json(start + b"}}")), self._contents[key]
            except DamagedData:
                pass  # It may be valid, with its keys in another order.
        document = load_json(text)
        meta = index.parse_meta(document)
        contents = self._intern(index.parse_records(document), index.parse_shapes(document))
        if found and list(document)[:2] == ["meta", "tensor_payload"]:
            self._contents[key] = contents
        return meta, contents

    def _rebuild(self, event_file: str) -> tuple[index.Meta, Contents] | None:
        """Records say what they are, so a step outlives its index."""
        folder, meta, records = self._source.folder, None, {}
        try:
            file = Window(folder, event_file, folder.size(event_file))
            for event, start, size in event_parser.scan(file, lambda e: self._source.damaged(event_file, e)):
                if 0 <= event.mode_step <= MAX_STEP:
                    meta = index.Meta(event.mode, event.mode_step, event_file)
                    records[event.name] = start, size
        except DAMAGE:
            return None
        return None if meta is None else (meta, self._intern(records, {}))

    def _intern(self, records: dict[str, index.Span], shapes: dict[str, index.Shape]) -> Contents:
        key = tuple(records), tuple(shapes)
        slots = self._slots.get(key)
        if slots is None:
            slots = self._slots[key] = Slots(*key)
            self.names |= slots.names
        return Contents(slots, array("q", chain.from_iterable(records.values())), shapes)

    def _sort_workers_and_find_last_complete(self) -> None:
        for mode, by_worker in self.entries.items():
            self.entries[mode] = {
                name: by_worker[name] for name in sorted(by_worker, key=layout.worker_order)
            }
        ranks = [
            steps for worker, steps in self.entries[ModeKeys.GLOBAL].items() if not layout.host_of(worker)
        ]
        self._last_steps.clear()
        self._steps.clear()
        # By each mode's own numbers: where one rank alone evaluates, the ranks' global steps drift apart.
        entries = [entry for steps in ranks for entry in steps.values()]
        counts = Counter((entry.mode, entry.mode_step) for entry in entries)
        complete = (
            each.global_step for each in entries if counts[each.mode, each.mode_step] >= self._num_workers
        )
        self._last_complete = max(complete, default=-1)
