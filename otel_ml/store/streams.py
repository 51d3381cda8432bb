"""Follow the workers' append-only files."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from otel_ml.store import frames, layout
from otel_ml.store.errors import DamagedData
from otel_ml.store.limits import MAX_FRAME_BYTES, MAX_JSON_BYTES, load_json
from otel_ml.store.watch import DAMAGE, Listing, Source
from otel_ml.store.window import Window

_TIME_TO_FINISH_A_WRITE = 0.05


class Streams:
    """Each worker's segments, in order."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._listing = Listing(source, layout.WORKERS, depth=2)
        self._segments: dict[tuple[str, str], dict[str, int]] = {}
        self.workers: list[str] = []
        self.hyperparameter_files: list[str] = []
        self._undecided: dict[str, str] = {}  # The files that have any such steps, by worker.
        self.generation = 0  # Rises with each look.

    def refresh(self, force: bool = False) -> Streams:
        self._listing.update(self._take, force)
        return self

    def segments(self, worker: str, stream: str) -> dict[str, int]:
        """The size of each, by its name."""
        return self._segments.get((worker, stream), {})

    def undecided(self, worker: str) -> Iterator[tuple[str, frames.Frame]]:
        """The file is replaced rather than added to, so it is read in one go."""
        if (name := self._undecided.get(worker)) is not None:
            damaged = partial(self.source.damaged, name)
            try:
                data = self.source.folder.read(name, MAX_FRAME_BYTES)
            except DAMAGE as error:
                damaged(error)
                return
            found = frames.Scanner().read(Window(self.source.folder, name, len(data), data), damaged)
            yield from ((name, frame) for frame in found if frame.kind == frames.STEPS)

    def documents(
        self, worker: str, stream: str, on_read: Callable[[int], object] = int
    ) -> Iterator[dict[str, Any]]:
        """The whole lines of a stream of JSON. `on_read` is told each one's bytes."""
        for name, size in self.segments(worker, stream).items():
            file, start = Window(self.source.folder, name, size), 0
            try:
                while start < size and (end := file.find(b"\n", start)) < size:
                    try:
                        yield load_json(file.read(start, min(end - start, MAX_JSON_BYTES + 1)))
                    except DamagedData as error:
                        self.source.damaged(name, error)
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

    def _take(self, files: dict[str, int]) -> None:
        self._segments = {}
        for match in sorted(filter(None, map(layout.SEGMENT_FILE.fullmatch, files)), key=lambda m: int(m[3])):
            sizes = self._segments.setdefault((layout.decode_worker(match[1]), match[2]), {})
            sizes[f"{layout.WORKERS}/{match[0]}"] = files[match[0]]
        spelled = sorted({name.partition("/")[0] for name in files}, key=layout.worker_order)
        self.workers = [layout.decode_worker(worker) for worker in spelled]
        names = map(layout.hyperparameters_file, spelled)
        self.hyperparameter_files = [
            name for name in names if name.removeprefix(f"{layout.WORKERS}/") in files
        ]
        self._undecided = {
            worker: name
            for worker, name in zip(self.workers, map(layout.undecided_file, spelled), strict=True)
            if files.get(name.removeprefix(f"{layout.WORKERS}/"))
        }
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
