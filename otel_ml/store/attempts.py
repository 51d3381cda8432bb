"""Which attempts a folder holds, and which of them a worker belongs in."""

from __future__ import annotations

import itertools
import json
import os
import re
import time
from dataclasses import dataclass, field
from typing import Any

from otel_ml._version import __version__
from otel_ml.collections import CollectionManager
from otel_ml.store import layout
from otel_ml.store.errors import DamagedData
from otel_ml.store.folder import Folder
from otel_ml.store.limits import load_json

_MAX_MANIFEST_BYTES = 1 << 20
# How many other launches may start in a folder between two ranks of one.
_LOOK_BACK = 16
_NUMBER = re.compile(r"[1-9][0-9]{0,8}")
_STEP_FOLDERS = {layout.INDEX: re.compile(r"[0-9]{9}"), "events": re.compile(r"[0-9]{12}")}


@dataclass(frozen=True)
class Member:
    """One process of a launch. `worker` is spelled as in file names."""

    run_id: str
    launch: str
    worker: str
    num_workers: int
    token: bytes = field(default_factory=lambda: os.urandom(8).hex().encode())

    @property
    def is_guest(self) -> bool:
        return layout.host_of(self.worker) is not None


def is_run(folder: Folder) -> bool:
    """Whether the folder itself holds a run, ours or smdebug's, or what is left of one."""
    return folder.exists(layout.MANIFEST) or _has_smdebug_files(folder)


def find(root: Folder) -> list[int]:
    """The numbers of the attempts, oldest first."""
    return [number for number in _candidates(root) if is_run(folder_of(root, number))]


def folder_of(root: Folder, number: int) -> Folder:
    return root.child(layout.attempt_folder(number))


def read_manifest(folder: Folder) -> dict[str, Any] | None:
    """None for a run of smdebug's. Raises DamagedData."""
    try:
        data = folder.read(layout.MANIFEST, _MAX_MANIFEST_BYTES)
        if not data:  # Without hard links, it is empty for a moment.
            time.sleep(0.2)
            data = folder.read(layout.MANIFEST, _MAX_MANIFEST_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return load_json(data)


def claim(root: Folder, member: Member) -> Folder:
    """Join the launch's attempt, or else start the next one. Safe to repeat after a failure."""
    folder = _take_seat(root, member)
    # smdebug waits for a collections file from every rank, and reads any one, so a guest adds none.
    placeholder = collections_json(CollectionManager(), member.num_workers)
    folder.create(layout.collections_file(layout.host_of(member.worker) or member.worker), placeholder)
    return folder


def finish(folder: Folder, member: Member) -> None:
    """Say that this rank is done. The last to do so ends the run."""
    if member.is_guest:
        return
    folder.create(f"{layout.CLOSED}/{member.worker}", b"")
    closed = [name for name in folder.entries(layout.CLOSED) if not name.endswith(".tmp")]
    if len(closed) >= member.num_workers:
        folder.create(layout.END_MARKER, b"")


def collections_json(manager: CollectionManager, num_workers: int) -> bytes:
    document = manager.to_json_dict()
    document["_meta"]["num_workers"] = num_workers
    return json.dumps(document).encode()


def _take_seat(root: Folder, member: Member) -> Folder:
    # Other ranks start attempts meanwhile. Those lie past `newest`, so none is stepped over.
    numbers = _candidates(root)
    newest = next((n for n in reversed(numbers) if is_run(folder_of(root, n))), 0)
    for number in reversed([n for n in numbers if n <= newest][-_LOOK_BACK:]):
        folder = folder_of(root, number)
        if _is_of_launch(folder, member):
            if (number == newest or not folder.exists(layout.END_MARKER)) and _join(folder, member):
                return folder
            break
    for number in itertools.count(newest + 1):
        folder = folder_of(root, number)
        if not _has_smdebug_files(folder):
            folder.create(layout.MANIFEST, _manifest(member))
        if _is_of_launch(folder, member) and _join(folder, member):
            break
        if not is_run(folder):
            raise OSError(f"{folder.path} does not keep what is written to it")
    return folder


def _join(folder: Folder, member: Member) -> bool:
    seat = f"{layout.JOINED}/{member.worker}"
    if folder.create(seat, member.token) or folder.read_range(seat, 0, 64) == member.token:
        return True
    # A guest is named after its process id, and in a long run those come round again.
    return member.is_guest and not folder.exists(layout.END_MARKER)


def _is_of_launch(folder: Folder, member: Member) -> bool:
    try:
        manifest = read_manifest(folder) or {}
    except DamagedData:
        return False
    return (
        manifest.get("version") == layout.VERSION
        and manifest.get("launch") == member.launch
        and (member.is_guest or manifest.get("num_workers") == member.num_workers)
    )


def _manifest(member: Member) -> bytes:
    fields = {
        "version": layout.VERSION,
        "written_by": f"otel-ml {__version__}",
        "run_id": member.run_id,
        "launch": member.launch,
        "num_workers": member.num_workers,
        "created_ns": time.time_ns(),
    }
    return json.dumps(fields).encode()


def _candidates(root: Folder) -> list[int]:
    return sorted({1, *(int(name) for name in root.entries(layout.ATTEMPTS) if _NUMBER.fullmatch(name))})


def _has_smdebug_files(folder: Folder) -> bool:
    return (
        any(map(layout.COLLECTIONS_FILE.fullmatch, folder.entries(layout.COLLECTIONS)))
        or folder.exists(layout.END_MARKER)
        or folder.exists(layout.SMDEBUG_CLAIM)
        or any(any(map(form.fullmatch, folder.entries(name))) for name, form in _STEP_FOLDERS.items())
    )
