"""Who is recording: the run, its launch and this process's place in it. Ranks agree without talking."""

from __future__ import annotations

import hashlib
import os
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

# The same on every rank of a launch, whatever its host, and apt to differ in the next launch.
_MARKS = (
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_RESTART_COUNT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_RUN_ID",
)


@dataclass(frozen=True)
class Identity:
    run_id: str
    launch: str  # The same on all ranks of one launch.
    rank: int = 0
    world_size: int = 1
    child: int | None = None  # The process id of a child that a rank forked.

    @property
    def worker(self) -> str:
        return f"worker_{self.rank}" + ("" if self.child is None else f"-{self.child}")

    @property
    def first(self) -> bool:
        return self.rank == 0 and self.child is None


class Hints(NamedTuple):
    """What a framework knows of this process, and the variables may not say."""

    place: tuple[int, int] | None = None  # The rank and the world size.
    brood: int | None = None  # Tells processes that were started together from their parent's other children.


class Origin:
    """Gives a process's identity, which stays open until `settle`: a script may learn its rank late."""

    def __init__(self, run_id: str | None, hints: Callable[[], Hints] = Hints) -> None:
        self._run_id, self._hints = run_id, hints
        launch = os.urandom(8).hex()
        self._alone = Identity(f"{time.strftime('%Y%m%d-%H%M%S')}-{launch[:4]}", launch)
        self._host: Identity | None = None  # Whose fork this process is.
        self._forking: Identity | None = None
        self.settled: Identity | None = None
        _origins.add(self)

    def identity(self) -> Identity:
        if self.settled is not None:
            return self.settled
        hints, host = self._hints(), self._host
        place = _place(hints)
        if host is not None and place in ((0, 1), (host.rank, host.world_size)):
            return replace(host, child=os.getpid())
        if place == (0, 1):
            return replace(self._alone, run_id=self._run_id or self._alone.run_id)
        siblings = _siblings(place[1], hints, named=bool(self._run_id))
        job = self._run_id or siblings or _job()
        launch = _digest(job, siblings, *map(_variable, _MARKS))
        return Identity(self._run_id or f"job-{_digest(job)[:10]}", launch, *place)

    def settle(self) -> Identity:
        self.settled = self.identity()
        return self.settled

    def carry_on(self, earlier: Origin) -> None:
        """Belong to the launch that `earlier` began in this process."""
        self._alone, self._host = earlier._alone, earlier._host


def _place(hints: Hints) -> tuple[int, int]:
    rank = _number("RANK", 0)
    world_size = max(_number("WORLD_SIZE", 1), rank + 1)
    # Where each host spawns its own ranks, the variables count hosts.
    if hints.place is not None and (not _variable("RANK") or hints.place[1] > world_size):
        return hints.place
    return rank, world_size


def _siblings(world_size: int, hints: Hints, *, named: bool) -> str | None:
    """The one process that started every rank, if there is one. A run id may join ranks of any parents."""
    if _number("LOCAL_WORLD_SIZE", 0) == world_size and (file := _variable("TORCHELASTIC_ERROR_FILE")):
        return file.rsplit(os.sep, 3)[0]  # torchrun's own temporary folder, above the restart's and rank's.
    if _multiprocessing_parent() is None:
        return None
    loopback = _variable("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    if named:
        certain = loopback and hints.brood is not None
    else:
        certain = loopback or _number("SLURM_JOB_NUM_NODES", 1) == 1
    return f"{_rendezvous()}, brood {hints.brood}" if certain else None


def _job() -> str:
    if launched := _variable("_OTEL_ML_LAUNCH"):
        return launched
    if scheduled := _variable("SLURM_JOB_ID"):
        return f"slurm {scheduled}"
    return _rendezvous()


def _rendezvous() -> str:
    parent = _multiprocessing_parent() or os.getppid()
    return f"{_variable('MASTER_ADDR')}:{_variable('MASTER_PORT')} from {parent} of {_start_time(parent)}"


def _multiprocessing_parent() -> int | None:
    multiprocessing: Any = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if hasattr(multiprocessing, "parent_process") else None
    return None if parent is None else int(parent.pid)


def _start_time(pid: int) -> int | None:
    """Process ids come round again, and in a container they are the same every time."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[19])
    except (OSError, IndexError, ValueError):
        return None


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str, default: int) -> int:
    text = _variable(name)
    return int(text) if text.isascii() and text.isdigit() else default


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


_origins: weakref.WeakSet[Origin] = weakref.WeakSet()


def _before_fork() -> None:
    for origin in list(_origins):
        origin._forking = origin.identity()  # The child has another parent, so it could not work this out.


def _after_fork() -> None:
    for origin in list(_origins):
        origin._host, origin.settled = origin._forking, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
