"""Files on their way to S3. They wait in a run folder of their own, which `open_run` reads like any other."""

from __future__ import annotations

import json
import os
import platform
import shutil
import tempfile
import threading
import time
from dataclasses import asdict
from typing import NamedTuple

from otel_ml.store import attempts, index, step_files
from otel_ml.store.destination import DiskDestination
from otel_ml.store.disk import DiskFolder, patiently
from otel_ml.store.limits import MAX_JSON_BYTES

# Small, as a segment is uploaded again each time that it has grown.
SEGMENT_BYTES = 256 << 10
_MAX_WAITING = 100_000
LABEL = "otel/upload.json"


class Parcel(NamedTuple):
    """A file as it was when last written. Each write makes a new parcel."""

    name: str
    size: int
    keep: bool  # It stays in the spool after its upload.
    index_file: str | None = None  # The index of an event file, which follows it.
    continues: bool = False  # Earlier records of the step may be on S3 already.


class Earlier(NamedTuple):
    """A step's earlier records, downloaded into the spool, and their index."""

    file: str
    index_json: bytes

    def put_before(self, folder: DiskFolder, name: str, index_file: str) -> None:
        merged = index.merge(self.index_json, folder.read(index_file, MAX_JSON_BYTES), folder.size(self.file))
        earlier, path = (os.path.join(folder.path, each) for each in (self.file, name))
        with open(earlier, "ab") as target, open(path, "rb") as source:
            shutil.copyfileobj(source, target)
        folder.put(index_file, merged)
        patiently(os.replace, earlier, path)


class Spool:
    def __init__(self, member: attempts.Member, url: str) -> None:
        self._disk = DiskDestination(tempfile.mkdtemp(prefix="otel-ml-spool-"), member)
        self.folder = self._disk.folder
        self._label = {"url": url, "member": asdict(member) | {"token": member.token.decode()}}
        self.label(None)
        self._lock = threading.RLock()
        self._waiting: dict[str, Parcel] = {}
        self._appended = 0  # Bytes that wait, when a segment last began to.

    def label(self, claimed: str | None) -> None:
        """Say where the files were going, so that what is left of them can be sent later."""
        process = {"host": platform.node(), "pid": os.getpid(), "time": time.time()}
        self.folder.put(LABEL, json.dumps(self._label | process | {"claimed": claimed}).encode())

    def put(self, name: str, data: bytes) -> None:
        with self._lock:
            self._disk.put(name, data)
            self._waiting[name] = Parcel(name, len(data), keep=True)

    def append(self, name: str, data: bytes, segment_bytes: int, most_bytes: int) -> None:
        with self._lock:
            self._check_room()
            if name not in self._waiting:
                self._appended = sum(each.size for each in self._waiting.values() if not each.index_file)
            if self._appended > most_bytes:
                raise OSError(f"what waits for S3 in {self.folder.path} has reached max_folder_size")
            self._disk.append(name, data)
            size = self.folder.size(name)
            self._waiting[name] = Parcel(name, size, keep=size < segment_bytes)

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

    def prepend(self, name: str, earlier: Earlier | None) -> None:
        """None if S3 has nothing of this step."""
        with self._lock:
            parcel = self._waiting[name]
            if earlier is not None and parcel.index_file is not None:
                earlier.put_before(self.folder, name, parcel.index_file)
            self._waiting[name] = parcel._replace(size=self.folder.size(name), continues=False)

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
