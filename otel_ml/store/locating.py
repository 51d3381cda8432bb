"""From a path that a user gave to the attempt's folder, or to an error that says what is there instead."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from otel_ml.store import attempts, layout
from otel_ml.store.disk import DiskFolder
from otel_ml.store.errors import NotARun, RunError, RunNotFound, RunUnreachable
from otel_ml.store.folder import Folder, is_s3, open_folder
from otel_ml.store.watch import DAMAGE

# Enough for a year of runs on disk. On S3 each costs several requests.
_MAX_FOLDERS_LOOKED_INTO = {False: 5000, True: 20}
_DEEPEST_FILE = 4  # As in otel/workers/WORKER/FILE.


def open_root(path: str | os.PathLike[str]) -> Folder:
    if not (given := os.fspath(path)):
        raise RunNotFound("the run's path is empty")
    if "://" in given and not is_s3(given)[0]:
        raise RunNotFound(f"there is no run at {given}: only a folder on disk or at s3:// can be read")
    return open_folder(given)


def find_attempt(root: Folder, attempt: int | None) -> int:
    try:
        numbers = attempts.find(root)
        if not numbers:
            raise _not_a_run(root)
    except RunError:
        raise
    except OSError as error:
        raise RunUnreachable(f"cannot read {root.path}: {error}") from error
    if attempt is not None and attempt not in numbers:
        raise RunNotFound(f"{root.path} has no attempt {attempt!r}, only {', '.join(map(str, numbers))}")
    return numbers[-1] if attempt is None else attempt


def _not_a_run(root: Folder) -> RunError:
    path = root.path
    if not root.remote and (around := _run_around(path)):
        return NotARun(f"{path} is not a run folder, but lies in one: {around}")
    if not root.remote and os.path.isfile(path):
        return NotARun(f"{path} is not a run folder, but a file")
    if not root.entries() and (root.remote or not os.path.exists(path)):
        return RunNotFound(f"there is no run at {path}: it does not exist{_if_a_run_id(root)}")
    if newest := _newest_in(root):
        return NotARun(f"{path} is a folder of runs, not a run: the newest is {newest}")
    if not root.remote and (newest := _newest_in(DiskFolder(os.path.join(path, layout.DEFAULT_PARENT)))):
        return NotARun(f"{path} is not a run folder: the newest run below it is {newest}")
    why = "it has no collections/, index/ or otel/ of a run" if root.entries() else "it is empty"
    return NotARun(f"{path} is not a run folder: {why}")


def _run_around(path: str) -> str | None:
    """The run that an existing file or folder is a part of."""
    for parent in Path(path).parents[:_DEEPEST_FILE] if os.path.exists(path) else ():
        with suppress(OSError):
            if attempts.is_run(DiskFolder(str(parent))):
                return str(parent)
    return None


def _if_a_run_id(root: Folder) -> str:
    """A hint, where a run's id was given in place of its folder."""
    usual = os.path.join(layout.DEFAULT_PARENT, os.path.basename(root.path))
    return f"; did you mean {usual}?" if not root.remote and os.path.isdir(usual) else ""


def _newest_in(root: Folder) -> str | None:
    names = sorted(root.entries())[-_MAX_FOLDERS_LOOKED_INTO[root.remote] :]
    runs = [run for name in names if (run := _run_in(root, name))]
    return max(runs)[1] if runs else None


def _run_in(root: Folder, name: str) -> tuple[int, str] | None:
    """When the run in this subfolder began, if there is one, and its path."""
    try:
        folder = root.child(name)
        numbers = attempts.find(folder)
        if not numbers:
            return None
        began = (attempts.read_manifest(attempts.folder_of(folder, numbers[-1])) or {}).get("created_ns")
        if not isinstance(began, int):
            began = 0 if folder.remote else os.stat(folder.path).st_mtime_ns
    except DAMAGE:
        return None
    return began, folder.path
