"""From a path that a user gave to the attempt's folder, or to an error that says what is there instead."""

from __future__ import annotations

import os

from otel_ml.store import attempts
from otel_ml.store.errors import NotARun, RunError, RunNotFound, RunUnreachable
from otel_ml.store.folder import Folder
from otel_ml.store.watch import DAMAGE

# Enough for a year of runs on disk. On S3 each costs several requests.
_MAX_FOLDERS_LOOKED_INTO = {False: 5000, True: 20}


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
    names = sorted(root.entries())
    if not names and (root.remote or not os.path.exists(root.path)):
        return RunNotFound(f"there is no run at {root.path}: it does not exist")
    runs = [run for name in names[-_MAX_FOLDERS_LOOKED_INTO[root.remote] :] if (run := _run_in(root, name))]
    if runs:
        return NotARun(f"{root.path} is a folder of runs, not a run: the newest is {max(runs)[1]}")
    return NotARun(f"{root.path} is not a run folder: it has no collections/, index/ or otel/ of a run")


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
