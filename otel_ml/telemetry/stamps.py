"""Stamps: all that the hot path writes, and how they are read back as phases.

A step's stamps are one flat list of `code, time` pairs. A phase's code opens it and `~code` closes it.
Writing one needs no state, which is what makes phases safe across threads and tasks.
"""

from __future__ import annotations

import os
import threading
import time
from typing import NamedTuple

from otel_ml._faults import warn_once

now = time.perf_counter_ns

# Time within a step that belongs to another, such as an evaluation between two micro-batches.
PAUSE = 0
# Phases that an adapter saw. Those marked by hand get their own codes, and outrank these.
DATA, FORWARD, BACKWARD, OPTIMIZER, CHECKPOINT = range(1, 6)
WAIT = 6  # For other ranks. It ranks with those marked by hand, so it is taken out of any phase around it.
OTHER = "other"

MAX_PHASES = 256
MAX_STAMPS = 16_384  # Past this, a step keeps its phases' totals but not each occurrence.

PHASE_NAMES = ["", "data", "forward", "backward", "optimizer", "checkpoint", "wait"]
_codes: dict[str, int] = {}
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # The thread that may have held it is gone.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Interval(NamedTuple):
    start: int
    end: int
    code: int


def code_of(name: str) -> int:
    """The code of a phase that is marked by hand."""
    if name not in _codes and len(_codes) >= MAX_PHASES:
        warn_once(
            "phases", f"there are over {MAX_PHASES} phase names; {name!r} and later ones count as other"
        )
        name = OTHER
    if name not in _codes:
        with _lock:
            PHASE_NAMES.append(name)
            _codes.setdefault(name, len(PHASE_NAMES) - 1)
    return _codes[name]


def _paired(stamps: list[int]) -> tuple[list[Interval], list[int]]:
    """The phases that closed, and the stamps of those still open."""
    opened: dict[int, list[int]] = {}
    closed = []
    for code, at in zip(stamps[::2], stamps[1::2], strict=False):
        if code >= 0:
            opened.setdefault(code, []).append(at)
        elif starts := opened.get(~code):
            closed.append(Interval(starts.pop(), at, ~code))
    return closed, [item for code, starts in opened.items() for at in starts for item in (code, at)]


def innermost_open(stamps: list[int]) -> int | None:
    still_open = _paired(stamps[:])[1]
    return max(zip(still_open[1::2], still_open[::2], strict=True))[1] if still_open else None


def intervals(stamps: list[int], start: int, end: int) -> list[Interval]:
    """The phases that lie within `start` and `end`, cut to fit, outer ones before those inside them."""
    inside = (each for each in _paired(stamps)[0] if each.end >= start and each.start <= end)
    cut = (Interval(max(each.start, start), min(each.end, end), each.code) for each in inside)
    return sorted(cut, key=lambda each: (each.start, -each.end))


def precedence(code: int) -> int:
    """Where phases overlap, the time goes to the highest precedence, and within it to the innermost."""
    return 2 if code == PAUSE else int(code >= WAIT)


def totals(phases: list[Interval]) -> dict[int, int]:
    """Nanoseconds by code. No moment counts twice."""
    edges = [(each.start, False, index) for index, each in enumerate(phases)]
    edges += [(each.end, True, index) for index, each in enumerate(phases)]
    owned: dict[int, int] = {}
    active: list[int] = []
    previous = 0
    for at, closes, index in sorted(edges):
        if active:
            owner = phases[max(active, key=lambda i: (precedence(phases[i].code), i))].code
            owned[owner] = owned.get(owner, 0) + at - previous
        if closes:
            active.remove(index)
        else:
            active.append(index)
        previous = at
    return owned


def fold(stamps: list[int]) -> None:
    """Shorten the list in place: each phase keeps its total, as one interval."""
    with _lock:
        length = len(stamps)  # Another thread may append meanwhile.
        closed, folded = _paired(stamps[:length])
        closed.sort(key=lambda each: (each.start, -each.end))
        at = closed[0].start if closed else 0
        for code, total in totals(closed).items():
            folded += (code, at, ~code, at + total)
            at += total
        stamps[:length] = folded[-MAX_STAMPS // 2 :]
