"""Keep a reader up to date with a live run, and say what it had to leave out."""

from __future__ import annotations

import time
from collections.abc import Callable

from otel_ml._faults import warn_once
from otel_ml.store import layout
from otel_ml.store.errors import DamagedData, RunUnreachable
from otel_ml.store.folder import Folder

# What is wrong with one file. Anything else, such as a server that is away, is no reason to skip it.
DAMAGE = (DamagedData, FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)

_FILES_THAT_LIST_FAST = 1000
_MAX_SHARE_OF_TIME = 0.1


class Source:
    """An attempt's folder, as all parts of its reader share it."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.refreshing = True
        self.ended = False
        self.damaged_files: set[str] = set()

    def has_ended(self) -> bool:
        self.ended = self.ended or self.folder.exists(layout.END_MARKER)
        return self.ended

    def damaged(self, name: str, problem: object) -> None:
        self.damaged_files.add(name)
        path = f"{self.folder.path}/{name}"
        warn_once(("damaged", path), f"{path} is damaged, and only what is whole is read: {problem}")


class Listing:
    """The files of one directory. Where listing them is slow, it gets a tenth of the time at most."""

    def __init__(self, source: Source, directory: str, depth: int) -> None:
        self._source, self._directory, self._depth = source, directory, depth
        self._next_look: float | None = None
        self.final = False  # The run had ended before the last look, so there is no more to come.

    def update(self, take: Callable[[dict[str, int]], None], force: bool = False) -> None:
        """If it is time for a look, pass each file's size to `take`."""
        if not (force or self._is_due()):
            return
        began, folder = time.monotonic(), self._source.folder
        ended = self._source.has_ended()
        try:
            files = folder.files(self._directory, self._depth)
        except DAMAGE as error:
            self._source.damaged(self._directory, error)
            files = {}
        except OSError as error:
            raise RunUnreachable(f"cannot list {folder.path}: {error}") from error
        cost = time.monotonic() - began if folder.remote or len(files) > _FILES_THAT_LIST_FAST else 0.0
        take(files)
        self.final, self._next_look = ended, time.monotonic() + cost / _MAX_SHARE_OF_TIME

    def _is_due(self) -> bool:
        if self._next_look is None:
            return True
        if self.final or not self._source.refreshing:
            return False
        return self._source.ended or time.monotonic() >= self._next_look
