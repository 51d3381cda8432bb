"""A folder of files, whether on disk or on S3."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Protocol


class Folder(Protocol):
    """Names are relative and use `/`. Every failure is an OSError, and a missing file a FileNotFoundError."""

    path: str
    remote: bool

    def child(self, name: str) -> Folder: ...

    def entries(self, directory: str = "") -> list[str]:
        """The names of the files and folders directly in `directory`; none if it is missing."""

    def files(self, directory: str, depth: int = 1) -> dict[str, int]:
        """The size of each file that lies `depth` levels below `directory`, by its name from there."""

    def size(self, name: str) -> int: ...

    def exists(self, name: str) -> bool: ...

    def read(self, name: str, limit: int) -> bytes:
        """A whole file. Raises DamagedData if it is larger than `limit`."""

    def read_each(self, names: Sequence[str], limit: int) -> Iterator[bytes | Exception]:
        """What `read` returns or raises for each name."""

    def read_range(self, name: str, start: int, length: int) -> bytes:
        """Part of a file that only ever grows. Fewer bytes come back if it ends first."""

    def put(self, name: str, data: bytes) -> None:
        """Write a file so that a reader sees all of it or none."""

    def create(self, name: str, data: bytes) -> bool:
        """As `put`, unless the file exists. Of several processes that try at once, one gets True."""


def is_s3(path: str | os.PathLike[str]) -> tuple[bool, str | None, str | None]:
    """`(True, bucket, key)` for an `s3://` address, else `(False, None, None)`."""
    path = os.fspath(path)
    if not path.startswith("s3://"):
        return False, None, None
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return True, bucket, key


def open_folder(path: str | os.PathLike[str]) -> Folder:
    _, bucket, prefix = is_s3(path)
    if bucket is not None and prefix is not None:
        from otel_ml.store.s3 import Client, S3Folder

        return S3Folder(Client(), bucket, prefix)
    from otel_ml.store.disk import DiskFolder

    return DiskFolder(os.path.expanduser(path))


def open_parent(path: str | os.PathLike[str]) -> tuple[Folder, str]:
    """The folder that holds a file, and the file's name in it."""
    if is_s3(path)[0]:
        parent, _, name = os.fspath(path).rpartition("/")
    else:
        parent, name = os.path.split(os.path.realpath(os.path.expanduser(path)))
    return open_folder(parent), name
