"""A folder on disk. No name and no symbolic link leads out of it."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from otel_ml.store.checksum import Buffer
from otel_ml.store.errors import DamagedData
from otel_ml.store.layout import check_name

_BINARY = getattr(os, "O_BINARY", 0)
_READ = os.O_RDONLY | _BINARY
_WRITE = os.O_WRONLY | os.O_CREAT | _BINARY | getattr(os, "O_NOFOLLOW", 0)
_JOINED_BYTES = 1 << 20
_ALLOCATED_ON_TRUST = 1 << 20
_MAX_REMEMBERED = 1 << 16
# On Windows, where a file that is in use is refused. A reader waits less, as it may meet many true refusals.
_RETRY_SECONDS, _WRITERS_RETRIES, _READERS_RETRIES = 0.005, 200, 5

Result = TypeVar("Result")


class DiskFolder:
    remote = False

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self._inside: dict[str, str] = {}

    def child(self, name: str) -> DiskFolder:
        return DiskFolder(self._resolve(name))

    def entries(self, directory: str = "") -> list[str]:
        return [entry.name for entry in self._scan(directory)]

    def files(self, directory: str, depth: int = 1) -> dict[str, int]:
        found = {}
        for entry in self._scan(directory):
            # An entry may vanish meanwhile, or be a link that leads outside.
            with contextlib.suppress(OSError):
                if depth > 1:
                    below = self.files(f"{directory}/{entry.name}", depth - 1)
                    found.update({f"{entry.name}/{name}": size for name, size in below.items()})
                elif entry.is_file():
                    found[entry.name] = entry.stat().st_size
        return found

    def dated(self, directory: str, prefix: str) -> Iterator[tuple[str, int, float]]:
        for folder in (name for name in self.entries(directory) if name.startswith(prefix)):
            for entry in self._scan(f"{directory}/{folder}"):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield f"{folder}/{entry.name}", status.st_size, status.st_mtime

    def size(self, name: str) -> int:
        return os.stat(self._resolve(name)).st_size

    def exists(self, name: str) -> bool:
        return os.path.lexists(os.path.join(self.path, name))

    def read(self, name: str, limit: int) -> bytes:
        descriptor = self._open_to_read(name)
        try:
            size = os.fstat(descriptor).st_size
            if size > limit:
                raise DamagedData(f"a file of more than {limit} bytes")
            return _read(descriptor, 0, size)
        finally:
            os.close(descriptor)

    def read_each(self, names: Sequence[str], limit: int) -> Iterator[bytes | Exception]:
        for name in names:
            try:
                yield self.read(name, limit)
            except (OSError, DamagedData) as error:
                yield error

    def read_range(self, name: str, start: int, length: int) -> bytes:
        descriptor = self._open_to_read(name)
        try:
            if length > _ALLOCATED_ON_TRUST:
                length = max(0, min(length, os.fstat(descriptor).st_size - start))
            return _read(descriptor, start, length)
        finally:
            os.close(descriptor)

    def put(self, name: str, *pieces: Buffer) -> None:
        with self._draft(name, f"{name}.tmp", pieces) as (draft, path):
            patiently(os.replace, draft, path)

    def create(self, name: str, data: bytes) -> bool:
        with self._draft(name, f"{name}.{os.urandom(8).hex()}.tmp", [data]) as (draft, path):
            try:
                _link(draft, path, data)
                created = True
            except FileExistsError:
                created = False
            patiently(os.unlink, draft)
        return created

    def append(self, name: str, *pieces: Buffer) -> int:
        """Add all of the pieces or none, and return where they start."""
        descriptor = self._open_to_write(self._target(name), os.O_APPEND)
        try:
            start = os.fstat(descriptor).st_size
            try:
                _write(descriptor, pieces)
            except BaseException:
                os.ftruncate(descriptor, start)
                raise
            return start
        finally:
            os.close(descriptor)

    def remove(self, name: str) -> None:
        """Delete a file, and its folder if that leaves it empty."""
        path = self._target(name)
        patiently(os.unlink, path)
        if "/" in name:
            with contextlib.suppress(OSError):
                os.rmdir(os.path.dirname(path))

    @contextlib.contextmanager
    def _draft(self, name: str, draft_name: str, pieces: Sequence[Buffer]) -> Iterator[tuple[str, str]]:
        path = self._target(name)
        draft = path + draft_name.removeprefix(name)
        descriptor = self._open_to_write(draft, os.O_TRUNC)
        try:
            try:
                _write(descriptor, pieces)
            finally:
                os.close(descriptor)
            yield draft, path
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def _open_to_read(self, name: str) -> int:
        return patiently(os.open, self._resolve(name), _READ, retries=_READERS_RETRIES)

    def _open_to_write(self, path: str, flags: int) -> int:
        try:
            return os.open(path, _WRITE | flags, 0o666)
        except FileNotFoundError:
            try:
                os.mkdir(os.path.dirname(path))
            except OSError:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            return os.open(path, _WRITE | flags, 0o666)

    def _scan(self, directory: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self._resolve(directory)) as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _target(self, name: str) -> str:
        directory, _, base = name.rpartition("/")
        return self._resolve(directory) + os.sep + base

    def _resolve(self, name: str) -> str:
        """The path of `name`, once it is known to lie inside."""
        path = self._inside.get(name) if name else self.path
        if path is None:
            check_name(name)
            path = self._target(name)
            if os.path.splitdrive(name.rpartition("/")[2])[0]:
                raise PermissionError(f"{name!r} leads outside the run folder")
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._check(name, path)
                if len(self._inside) >= _MAX_REMEMBERED:
                    self._inside.clear()
                self._inside[name] = path
        return path

    def _check(self, name: str, path: str) -> None:
        kind = os.lstat(path).st_mode
        if stat.S_ISLNK(kind):
            root = os.path.join(os.path.realpath(self.path), "")
            if not os.path.join(os.path.realpath(path), "").startswith(root):
                raise PermissionError(f"{name!r} leads outside the run folder")
            if not os.path.exists(path):
                raise PermissionError(f"{name!r} is a broken link")
            kind = os.stat(path).st_mode
        if not (stat.S_ISREG(kind) or stat.S_ISDIR(kind)):
            raise PermissionError(f"{name!r} is not a plain file")


def patiently(call: Callable[..., Result], *arguments: object, retries: int = _WRITERS_RETRIES) -> Result:
    """Windows neither replaces nor deletes a file that a reader has open, nor opens one while it does."""
    for _ in range(retries if sys.platform == "win32" else 0):
        try:
            return call(*arguments)
        except PermissionError:
            time.sleep(_RETRY_SECONDS)
    return call(*arguments)


def _link(draft: str, path: str, data: bytes) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:
        # Some network file systems have no hard links. There, the file is empty for a moment.
        with open(path, "xb") as file:
            file.write(data)


def _seek_and_read(descriptor: int, length: int, start: int, /) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, length)


_read_at = os.pread if hasattr(os, "pread") else _seek_and_read


def _read(descriptor: int, start: int, length: int) -> bytes:
    data = _read_at(descriptor, length, start)
    while len(data) < length and (more := _read_at(descriptor, length - len(data), start + len(data))):
        data += more
    return data


def _write(descriptor: int, pieces: Sequence[Buffer]) -> None:
    """In few system calls: each one hands the GIL to the training thread and has to win it back."""
    small = sum(map(len, pieces)) <= _JOINED_BYTES
    for piece in [b"".join(pieces)] if small else pieces:  # type: ignore[arg-type]
        view = memoryview(piece)  # type: ignore[arg-type]
        while view:
            view = view[os.write(descriptor, view) :]
