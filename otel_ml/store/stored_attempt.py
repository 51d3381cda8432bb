"""Everything that an attempt holds, each part read when it is first asked for."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from otel_ml.collections import Collection, CollectionManager
from otel_ml.store import attempts, event_parser, layout
from otel_ml.store.catalog import Catalog, Entry
from otel_ml.store.errors import InvalidWorker, UnsupportedVersion
from otel_ml.store.files import parse_collections
from otel_ml.store.folder import Folder
from otel_ml.store.limits import MAX_JSON_BYTES, load_json
from otel_ml.store.stored_steps import StoredSteps
from otel_ml.store.stored_summaries import StoredSummaries
from otel_ml.store.streams import Streams
from otel_ml.store.watch import DAMAGE, Listing, Source

_MAX_RUN_ID_BYTES = 1000


class Attempt:
    def __init__(self, folder: Folder, range_steps: tuple[int | None, int | None]) -> None:
        self.source = Source(folder)
        self.manifest = self._read_manifest()
        self.streams = Streams(self.source)
        self.steps = StoredSteps(self.streams)
        self.summaries = StoredSummaries(self.streams)
        self._range_steps = range_steps
        self._collections_listing = Listing(self.source, layout.COLLECTIONS, depth=1)
        self._collections_sizes: dict[str, int] = {}
        self._manager = CollectionManager()

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.source, self.num_workers, self._range_steps)

    def run_id(self) -> str | None:
        if "run_id" not in self.manifest:
            return None
        try:
            return self.source.folder.read(layout.RUN_ID, _MAX_RUN_ID_BYTES).decode(errors="replace")
        except FileNotFoundError:
            pass
        except DAMAGE as error:
            self.source.damaged(layout.RUN_ID, error)
        return str(self.manifest["run_id"])

    @property
    def num_workers(self) -> int:
        if "num_workers" not in self.manifest:
            self.collections()
        number = self.manifest.get("num_workers", self._manager.meta.get("num_workers"))
        return number if isinstance(number, int) and number > 0 else 1

    def written_at(self, entry: Entry) -> int | None:
        """In Unix nanoseconds, by the first record of the step that is whole."""
        spans = entry.contents.spans
        for offset, size in sorted(zip(spans[::2], spans[1::2], strict=True)):
            try:
                return event_parser.parse_time(self.source.folder.read_range(entry.event_file, offset, size))
            except DAMAGE as error:
                self.source.damaged(entry.event_file, error)
        return None

    def refresh(self) -> None:
        self._collections_listing.update(self._read_collections, force=True)
        self.streams.refresh(force=True)
        if "catalog" in vars(self):
            self.catalog.refresh(force=True)

    def collections(self) -> dict[str, Collection]:
        """As the files list them, with the members of all workers."""
        self._collections_listing.update(self._read_collections)
        return self._manager.collections

    def workers(self) -> list[str]:
        indexed = {worker for by_worker in self.catalog.refresh().entries.values() for worker in by_worker}
        return sorted(indexed.union(self.streams.refresh().workers), key=layout.worker_order)

    def check_worker(self, worker: str | None) -> None:
        if worker is not None and worker not in self.streams.workers and worker not in self.workers():
            raise InvalidWorker(worker)

    def hyperparameters(self) -> dict[str, Any]:
        """Those of the first worker that wrote any."""
        for name in self.streams.refresh().hyperparameter_files:
            try:
                return load_json(self.source.folder.read(name, MAX_JSON_BYTES))
            except DAMAGE as error:
                self.source.damaged(name, error)
        return {}

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = attempts.read_manifest(self.source.folder) or {}
        except DAMAGE as error:
            self.source.damaged(layout.MANIFEST, error)
            return {}
        version = manifest.get("version", layout.VERSION)
        if version != layout.VERSION:
            raise UnsupportedVersion(
                f"{self.source.folder.path} is in format version {version!r:.40}, and this otel-ml reads "
                f"version {layout.VERSION}: upgrade otel-ml"
            )
        return manifest

    def _read_collections(self, files: dict[str, int]) -> None:
        if files == self._collections_sizes:
            return
        found = sorted(
            filter(None, map(layout.COLLECTIONS_FILE.fullmatch, files)),
            key=lambda m: layout.worker_order(m[1]),
        )
        names = [f"{layout.COLLECTIONS}/{match[0]}" for match in found]
        merged, previous = CollectionManager(), None
        for name, text in zip(names, self.source.folder.read_each(names, MAX_JSON_BYTES), strict=True):
            try:
                if isinstance(text, Exception):
                    raise text
                if text != previous:
                    _merge(merged, parse_collections(text))
                previous = text
            except DAMAGE as error:
                self.source.damaged(name, error)
        self._manager, self._collections_sizes = merged, files


def _merge(merged: CollectionManager, manager: CollectionManager) -> None:
    merged.meta = manager.meta
    for name, collection in manager.collections.items():
        merged.collections.setdefault(name, collection).tensor_names.update(collection.tensor_names)
