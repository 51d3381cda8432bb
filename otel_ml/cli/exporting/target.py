"""Where an export goes. Nothing lands in the run or outside the target, and no file is left half done."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from otel_ml.cli import terminal
from otel_ml.settings import SettingError
from otel_ml.store.folder import is_s3

_STDOUT = "-"


class Target:
    def __init__(self, path: str, run_folder: str) -> None:
        if "://" in path:
            raise SettingError(f"--out must be a local path, not {path!r}")
        self.path = os.path.expanduser(path)
        is_device = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
        self.is_stream = path == _STDOUT or is_device
        self._root = _real(self.path)
        self._run = None if is_s3(run_folder)[0] else _real(os.path.expanduser(run_folder))
        if not self.is_stream:
            self._keep_out_of_the_run(self._root)

    @contextmanager
    def single_file(self, default_name: str) -> Iterator[IO[bytes]]:
        """The target itself, or if that is a folder, a file in it."""
        if self.path == _STDOUT:
            with terminal.binary_output() as output:
                yield output
            return
        if self._root.is_dir() or self.path.endswith(("/", os.sep)):
            self.path, self._root = os.path.join(self.path, default_name), self._root / default_name
        with open(self.path, "wb") if self.is_stream else self._replacing(self._root) as file:
            yield file

    @contextmanager
    def file(self, *parts: str) -> Iterator[IO[bytes]]:
        """A file below the target, which is a folder."""
        if self.is_stream or (os.path.exists(self.path) and not self._root.is_dir()):
            raise SettingError(f"--out must be a folder for this format, and {self.path} is a file")
        folder = _real(self._root.joinpath(*parts[:-1]))
        if not folder.is_relative_to(self._root):
            raise SettingError(f"{os.path.join(self.path, *parts[:-1])} leads out of {self.path}; remove it")
        with self._replacing(folder / parts[-1]) as file:
            yield file

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[IO[bytes]]:
        """Renaming also replaces a link, where writing would follow it."""
        self._keep_out_of_the_run(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".otel-ml-{os.urandom(6).hex()}.tmp")
        try:
            with open(partial, "xb") as file:
                yield file
            partial.replace(path)
        except OSError as error:
            if error.filename == str(partial):
                error.filename = str(path)
            raise
        finally:
            partial.unlink(missing_ok=True)

    def _keep_out_of_the_run(self, path: Path) -> None:
        if self._run is not None and path.is_relative_to(self._run):
            raise SettingError(f"{path} is inside the run; give --out a path outside {self._run}")


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
