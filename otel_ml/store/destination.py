"""Where a writer's files go."""

from __future__ import annotations

from typing import Protocol

from otel_ml.store import attempts, layout, step_files
from otel_ml.store.disk import DiskFolder
from otel_ml.store.pruning import Quota

_IDENTITY_BYTES = 4096


class Destination(Protocol):
    segment_bytes: int  # Once a file that is appended to has this size, the next one begins.
    left_in: str | None  # After `close`, the folder that holds what could not be uploaded.

    @property
    def location(self) -> str: ...

    def put(self, name: str, data: bytes) -> None: ...

    def append(self, name: str, data: bytes) -> None: ...

    def add_step(self, files: step_files.StepFiles, may_exist: bool) -> None: ...

    def flush(self) -> None: ...

    def close(self, finished: bool, timeout: float) -> None: ...


class DiskDestination:
    """An attempt on disk, claimed on construction. It holds no buffer and no open file for a fork to copy."""

    segment_bytes = 256 << 20
    left_in: str | None = None

    def __init__(self, root: str, member: attempts.Member, quota: Quota | None = None) -> None:
        self.folder = DiskFolder(attempts.claim(DiskFolder(root), member).path)
        self._member, self._quota = member, quota
        self._identity = self._read_identity()

    @property
    def location(self) -> str:
        return self.folder.path

    def put(self, name: str, data: bytes) -> None:
        self._still_ours().put(name, data)

    def append(self, name: str, data: bytes) -> None:
        folder = self._still_ours()
        if self._quota is not None:
            self._quota.enforce(folder)
        folder.append(name, data)

    def add_step(self, files: step_files.StepFiles, may_exist: bool) -> None:
        step_files.store(self._still_ours(), files, may_exist)

    def flush(self) -> None:
        """Every write has reached the operating system already."""

    def close(self, finished: bool, timeout: float = 0.0) -> None:
        if finished:
            attempts.finish(self._still_ours(), self._member)

    def _still_ours(self) -> DiskFolder:
        """A folder that was deleted may since have been given to another run."""
        if self._read_identity() != self._identity:
            raise FileNotFoundError(f"the run folder {self.location} was removed")
        return self.folder

    def _read_identity(self) -> bytes | None:
        try:
            return self.folder.read_range(layout.MANIFEST, 0, _IDENTITY_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            return None
