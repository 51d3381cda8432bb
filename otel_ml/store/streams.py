"""Follow the workers' append-only files."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from otel_ml.store import frames, layout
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
        self.generation = 0  # Rises with each look.

    def refresh(self, force: bool = False) -> Streams:
        self._listing.update(self._take, force)
        return self

    def segments(self, worker: str, stream: str) -> dict[str, int]:
        """The size of each, by its name."""
        return self._segments.get((worker, stream), {})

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
                if scanner.offset < size and not self._is_growing(name, size):
                    damaged("its end is cut off")
            except DAMAGE as error:
                damaged(error)
            self._sizes_read[name] = size

    def _is_growing(self, name: str, size: int) -> bool:
        source = self._streams.source
        if not source.ended:
            time.sleep(_TIME_TO_FINISH_A_WRITE)
        return source.folder.size(name) > size
