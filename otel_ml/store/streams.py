"""Follow the workers' append-only files."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from otel_ml.store import frames, layout
from otel_ml.store.limits import MAX_FRAME_BYTES, MAX_JSON_BYTES, load_json
from otel_ml.store.watch import DAMAGE, Listing, Source
from otel_ml.store.window import Window

_TIME_TO_FINISH_A_WRITE = 0.05
# What JSON of the wrong form makes a decoder raise.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)

T = TypeVar("T")


class Streams:
    """Each worker's segments, in order."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._listing = Listing(source, layout.WORKERS, depth=2)
        self._segments: dict[tuple[str, str], dict[str, int]] = {}
        self.workers: list[str] = []
        self.hyperparameter_files: list[str] = []
        self._undecided_files: dict[str, str] = {}  # Those that are not empty, by worker.
        self._undecided: dict[str, list[tuple[str, frames.Frame]]] = {}  # Those read since the last look.
        self.generation = 0  # Rises with each look.

    def refresh(self, force: bool = False) -> Streams:
        self._listing.update(self._take, force)
        return self

    def segments(self, worker: str, stream: str) -> dict[str, int]:
        """The size of each, by its name."""
        return self._segments.get((worker, stream), {})

    def undecided(self, worker: str) -> list[tuple[str, frames.Frame]]:
        """The frames of the steps that the worker still held, each with its file's name."""
        if worker not in self._undecided:
            name = self._undecided_files.get(worker)
            self._undecided[worker] = [] if name is None else self._read_whole(name)
        return self._undecided[worker]

    def documents(
        self,
        worker: str,
        stream: str,
        decode: Callable[[dict[str, Any]], T],
        on_read: Callable[[int], object] = int,
    ) -> Iterator[T]:
        """What `decode` makes of each whole line of JSON. `on_read` is told each line's bytes."""
        for name, size in self.segments(worker, stream).items():
            file, start = Window(self.source.folder, name, size), 0
            try:
                while start < size and (end := file.find(b"\n", start)) < size:
                    line = file.read(start, min(end - start, MAX_JSON_BYTES + 1))
                    try:
                        decoded = decode(load_json(line))
                    except _MALFORMED as error:
                        self.source.damaged(name, error)
                    else:
                        yield decoded
                    on_read(end + 1 - start)
                    start = end + 1
                self.check_end(name, start, size)
            except DAMAGE as error:
                self.source.damaged(name, error)

    def check_end(self, name: str, read: int, size: int) -> None:
        """Warn about a file that stops in the middle of something, unless it is only being written."""
        if read < size:
            time.sleep(0 if self.source.ended else _TIME_TO_FINISH_A_WRITE)
            if self.source.folder.size(name) <= size:
                self.source.damaged(name, "its end is cut off")

    def _read_whole(self, name: str) -> list[tuple[str, frames.Frame]]:
        """In one go, as the file is replaced rather than added to."""
        damaged = partial(self.source.damaged, name)
        try:
            data = self.source.folder.read(name, MAX_FRAME_BYTES)
        except DAMAGE as error:
            damaged(error)
            return []
        found = frames.Scanner().read(Window(self.source.folder, name, len(data), data), damaged)
        return [(name, frame) for frame in found if frame.kind == frames.STEPS]

    def _take(self, listed: dict[str, int]) -> None:
        """Files of no known kind are passed over, and so are folders that no worker can be named after."""
        folders = {name.partition("/")[0] for name in listed}
        spelled = sorted(filter(layout.PLAIN_WORKER.fullmatch, folders), key=layout.worker_order)
        self.workers = [layout.decode_worker(worker) for worker in spelled]
        sizes = {f"{layout.WORKERS}/{name}": size for name, size in listed.items()}
        self._segments = {}
        for match in sorted(
            filter(None, map(layout.SEGMENT_FILE.fullmatch, listed)), key=lambda m: int(m[3])
        ):
            if match[4] == layout.STREAM_SUFFIXES.get(match[2]):
                segments = self._segments.setdefault((layout.decode_worker(match[1]), match[2]), {})
                segments[f"{layout.WORKERS}/{match[0]}"] = listed[match[0]]
        self.hyperparameter_files = list(
            filter(sizes.__contains__, map(layout.hyperparameters_file, spelled))
        )
        undecided = zip(self.workers, map(layout.undecided_file, spelled), strict=True)
        self._undecided_files = {worker: name for worker, name in undecided if sizes.get(name)}
        self._undecided = {}
        self.generation += 1


class Cursor:
    """A place in one worker's stream of frames."""

    def __init__(self, streams: Streams, worker: str, stream: str, kind: int) -> None:
        self._streams, self._worker, self._stream, self._kind = streams, worker, stream, kind
        self._scanners: dict[str, frames.Scanner] = defaultdict(frames.Scanner)
        self._sizes_read: dict[str, int] = {}

    def read(self) -> Iterator[tuple[str, frames.Frame]]:
        """The frames not yet read, each with its file's name."""
        source = self._streams.source
        for name, size in self._streams.segments(self._worker, self._stream).items():
            if self._sizes_read.get(name) == size:
                continue
            scanner, damaged = self._scanners[name], partial(source.damaged, name)
            try:
                for frame in scanner.read(Window(source.folder, name, size), damaged):
                    if frame.kind == self._kind:
                        yield name, frame
                self._streams.check_end(name, scanner.offset, size)
            except DAMAGE as error:
                damaged(error)
            self._sizes_read[name] = size
