"""Join the component totals of processes that have ended, or a server that replaces its workers fills a disk.

There is no lock. A folded file has a number that only one process can create, and names the files that it
holds. Those are removed only afterwards, so a reader counts each call once wherever a folder is interrupted.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Protocol

from otel_ml.store import components, layout
from otel_ml.store.errors import DamagedData
from otel_ml.store.limits import MAX_JSON_BYTES

_AT_ONCE = 200  # On S3, each is three requests.


class Foldable(Protocol):
    def entries(self, directory: str = "") -> list[str]: ...

    def read(self, name: str, limit: int) -> bytes: ...

    def create(self, name: str, data: bytes) -> bool: ...

    def remove(self, name: str) -> None: ...


def fold(folder: Foldable, rank: str, times: Mapping[str, float]) -> None:
    """`times` has the rank's and its children's files of totals, by their names from `layout.WORKERS`."""
    with suppress(FileNotFoundError):  # Another process is at it.
        number = max(map(components.folding_of, times), default=0)
        rows: list[components.ComponentStats] = []
        left = {name: at for name, at in times.items() if not components.folding_of(name)}
        if number:
            rows, _, held = _read(folder, components.folded_name(rank, number))
            _remove(folder, [name for name in held if left.pop(name, None) is not None])
        holds = []
        for name in sorted(left, key=left.__getitem__)[:_AT_ONCE]:
            own, ended, _ = _read(folder, name)
            if own and (ended or time.time() - left[name] > 2 * components.LONGEST_PAUSE):
                rows += own
                holds.append(name)
        name = components.folded_name(rank, number + 1)
        data = components.encode(components.merged(rows), holds=holds)
        if holds and folder.create(f"{layout.WORKERS}/{name}", data):
            # If this process was slow, the number has been used and freed, and a later file counts.
            beside = folder.entries(f"{layout.WORKERS}/{rank}")
            if all(components.folding_of(f"{rank}/{each}") <= number + 1 for each in beside):
                _remove(folder, [*filter(components.folding_of, times), *holds])


def _read(folder: Foldable, name: str) -> components.Filed:
    try:
        return components.decode(folder.read(f"{layout.WORKERS}/{name}", MAX_JSON_BYTES))
    except DamagedData:
        return components.Filed([])


def _remove(folder: Foldable, names: Iterable[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError):
            folder.remove(f"{layout.WORKERS}/{name}")
            if layout.host_of(worker := name.partition("/")[0]):
                folder.remove(f"{layout.JOINED}/{worker}")  # A guest's seat, which nobody looks at again.
