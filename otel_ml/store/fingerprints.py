"""Fingerprints of the ranks' weights, and where they differ.

A `roster` note names some parameters once. Each `fingerprint` note then holds eight hex digits for each.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from otel_ml.store import layout
from otel_ml.store.notes import FINGERPRINT, ROSTER

if TYPE_CHECKING:
    from otel_ml.store.run import Run

_DIGITS = 8


class Roster(NamedTuple):
    names: tuple[str, ...]
    group: int | None  # The first of the ranks that must hold the same values, if that is known.
    method: str  # Hashes that were made in different ways cannot be compared.

    @property
    def key(self) -> str:
        return hashlib.blake2b(repr(self).encode(), digest_size=6).hexdigest()

    def note(self) -> dict[str, Any]:
        return {"key": self.key, **self._asdict()}


class Comparison(NamedTuple):
    """Of the weights that some ranks had when a train step began."""

    step: int
    workers: tuple[str, ...]
    odd: tuple[str, ...]  # Those outside the majority. In a tie, the lowest rank's side is the majority.
    differing: tuple[str, ...]  # The parameters' names.
    parameters: int  # How many were compared.
    declared: bool  # The framework says that they are replicas. Others may differ on purpose.


def spell(hashes: Sequence[int]) -> str:
    return "".join(f"{each & 0xFFFFFFFF:08x}" for each in hashes)


def compare(run: Run) -> Iterator[Comparison]:
    """In the order of steps, one for each set of parameters that two ranks or more fingerprinted."""
    rosters: dict[str, Roster] = {}
    found: dict[tuple[int, str], dict[str, list[str]]] = {}  # By step and roster: who has which hashes.
    for worker in run.workers():
        if layout.host_of(worker) is None:
            for step, key, hashes in _read(run, worker, rosters):
                found.setdefault((step, key), {}).setdefault(hashes, []).append(worker)
    for (step, key), sides in sorted(found.items()):
        if key in rosters and sum(map(len, sides.values())) > 1:
            yield _compare(step, rosters[key], sides)


def _read(run: Run, worker: str, rosters: dict[str, Roster]) -> Iterator[tuple[int, str, str]]:
    seen = set()
    for note in run.notes(None, worker):
        match note.kind, note.data:
            case kind, {"key": str(key), "names": list(names), "method": str(method)} if kind == ROSTER:
                if key not in rosters:
                    rosters[key] = Roster(tuple(map(str, names)), note.data.get("group"), method)
            case kind, {"roster": str(key), "hashes": str(hashes)} if kind == FINGERPRINT:
                if note.step is not None and (note.step, key) not in seen:
                    seen.add((note.step, key))
                    yield note.step, key, hashes


def _compare(step: int, roster: Roster, sides: dict[str, list[str]]) -> Comparison:
    ((usual, _),) = Counter({hashes: len(workers) for hashes, workers in sides.items()}).most_common(1)
    others = [hashes for hashes in sides if hashes != usual]
    places = {name: slice(_DIGITS * at, _DIGITS * (at + 1)) for at, name in enumerate(roster.names) if others}
    return Comparison(
        step=step,
        workers=tuple(sorted((each for side in sides.values() for each in side), key=layout.worker_order)),
        odd=tuple(sorted((each for hashes in others for each in sides[hashes]), key=layout.worker_order)),
        differing=tuple(name for name, at in places.items() if any(each[at] != usual[at] for each in others)),
        parameters=len(roster.names),
        declared=roster.group is not None,
    )
