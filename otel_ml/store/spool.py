"""Files on their way to S3. They wait in a run folder of their own, which `open_run` reads like any other."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from typing import NamedTuple

from otel_ml.store import attempts, index, step_files
from otel_ml.store.destination import DiskDestination
from otel_ml.store.limits import MAX_JSON_BYTES

# Small, as a segment is uploaded again each time that it has grown.
SEGMENT_BYTES = 256 << 10
_MAX_WAITING = 100_000


class Parcel(NamedTuple):
    """A file as it was when last written. Each write makes a new parcel."""

    name: str
    size: int
    keep: bool  # It stays in the spool after its upload.
    index_file: str | None = None  # The index of an event file, which follows it.
    continues: bool = False  # Earlier records of the step may be on S3 already.


class Spool:
    def __init__(self, member: attempts.Member) -> None:
        self._disk = DiskDestination(tempfile.mkdtemp(prefix="otel-ml-spool-"), member)
        self.folder = self._disk.folder
        self._lock = threading.RLock()
        self._waiting: dict[str, Parcel] = {}

    def put(self, name: str, data: bytes) -> None:
        with self._lock:
            self._disk.put(name, data)
            self._waiting[name] = Parcel(name, len(data), keep=True)

    def append(self, name: str, data: bytes) -> None:
        with self._lock:
            self._check_room()
            self._disk.append(name, data)
            size = self.folder.size(name)
            self._waiting[name] = Parcel(name, size, keep=size < SEGMENT_BYTES)

    def add_step(self, files: step_files.StepFiles, may_exist: bool) -> None:
        name = files.event_file
        with self._lock:
            self._check_room()
            self._disk.add_step(files, may_exist)
            continues = self._waiting[name].continues if name in self._waiting else may_exist
            self._waiting[name] = Parcel(name, self.folder.size(name), False, files.index_file, continues)

    def waiting(self) -> list[str]:
        """In the order of their first writes, so that indexes appear in step order."""
        with self._lock:
            return list(self._waiting)

    def take(self, name: str) -> tuple[Parcel, bytes]:
        """A parcel with the part of it that a later write would replace: its index, or a whole small file."""
        with self._lock:
            parcel = self._waiting[name]
            if parcel.index_file or parcel.keep:
                return parcel, self.folder.read(parcel.index_file or name, 1 << 62)
            return parcel, b""

    def prepend(self, name: str, earlier_file: str, earlier_index: bytes) -> None:
        """Put a step's earlier records, which were downloaded into the spool, before its new ones."""
        with self._lock:
            parcel = self._waiting[name]
            assert parcel.index_file is not None
            new_index = self.folder.read(parcel.index_file, MAX_JSON_BYTES)
            merged = index.merge(earlier_index, new_index, self.folder.size(earlier_file))
            earlier, path = (os.path.join(self.folder.path, each) for each in (earlier_file, name))
            with open(earlier, "ab") as target, open(path, "rb") as source:
                shutil.copyfileobj(source, target)
            self.folder.put(parcel.index_file, merged)
            os.replace(earlier, path)
            self._waiting[name] = parcel._replace(size=self.folder.size(name), continues=False)

    def start_afresh(self, name: str) -> None:
        """S3 has nothing of this step."""
        with self._lock:
            self._waiting[name] = self._waiting[name]._replace(continues=False)

    def sent(self, parcel: Parcel) -> None:
        with self._lock:
            if self._waiting[parcel.name] is parcel:
                del self._waiting[parcel.name]
                for name in () if parcel.keep else filter(None, (parcel.index_file, parcel.name)):
                    self.folder.remove(name)

    def abandon(self, name: str) -> None:
        with self._lock:
            del self._waiting[name]

    def close(self, finished: bool) -> None:
        self._disk.close(finished)

    def discard(self) -> None:
        shutil.rmtree(self.folder.path, ignore_errors=True)

    def _check_room(self) -> None:
        if len(self._waiting) >= _MAX_WAITING:
            raise OSError(
                f"{_MAX_WAITING} files in {self.folder.path} are waiting for S3, so no more are kept"
            )
