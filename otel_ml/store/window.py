"""Walk through a file of any size, on disk or S3, with few reads and little memory."""

from __future__ import annotations

from otel_ml.store.folder import Folder

_SIZE = 1 << 20


class Window:
    """The first `size` bytes of a file, whose `start` may have been read already."""

    def __init__(self, folder: Folder, name: str, size: int, start: bytes = b"") -> None:
        self._folder, self._name, self.size = folder, name, size
        self._start, self._data = 0, start

    def read(self, start: int, length: int) -> bytes:
        """Fewer bytes come back only at the end of the file."""
        end = min(start + length, self.size)
        if start < self._start or end > self._start + len(self._data):
            wanted = min(max(length, _SIZE), self.size - start)
            self._start, self._data = start, self._folder.read_range(self._name, start, wanted)
        return self._data[start - self._start : end - self._start]

    def find(self, marker: bytes, start: int) -> int:
        """Where `marker` next occurs, or else the file's size."""
        while start + len(marker) <= self.size and len(self.read(start, len(marker))) == len(marker):
            found = self._data.find(marker, start - self._start)
            if found >= 0:
                return self._start + found
            start = self._start + len(self._data) - len(marker) + 1
        return self.size
