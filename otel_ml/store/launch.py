"""Who is recording: the run, its launch and this process's place in it. Ranks agree without talking."""

from __future__ import annotations

import os
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

from otel_ml.store import launchers, processes
from otel_ml.store.launchers import ALONE, Place, number, variable

PROGRAM = "_OTEL_ML_PROGRAM"  # The variable that has the id of the process that `otel-ml run` became.

_KEY = "otel_ml"
_SERVERS = ("uvicorn", "hypercorn", "granian")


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
        self._recording = ""
        self.settled: Identity | None = None
        _origins.add(self)

    def identity(self) -> Identity:
        if self.settled is not None:
            return self.settled
        hints, host = self._hints(), self._host or self._spawner()
        place = _place(hints)
        if host is not None and place in (ALONE, (host.rank, host.world_size)):
            return replace(host, child=os.getpid())
        if place == ALONE and (master := server_master()) is not None:
            launch = _digest(master, processes.start_time(master))
            return Identity(self._run_id or f"server-{launch[:10]}", launch, child=os.getpid())
        if place == ALONE:
            return replace(self._alone, run_id=self._run_id or _elastic_id() or self._alone.run_id)
        siblings = _siblings(place.world_size, hints, named=bool(self._run_id))
        within = launchers.launch_within_job(place.world_size)
        job = self._run_id or siblings or _job(within)
        # The same on every rank of a launch, whatever its host, and apt to differ in the next launch.
        marks = variable("MASTER_PORT"), launchers.scheduled_job(), within, launchers.restarts()
        launch = _digest(job, siblings, *marks)
        return Identity(self._run_id or f"job-{_digest(job)[:10]}", launch, *place)

    def settle(self) -> Identity:
        self.settled = self.identity()
        if self._recording:
            heirlooms()[_KEY] = os.getpid(), self._recording, astuple(self.settled)
        return self.settled

    def is_outdated(self) -> bool:
        """Whether the process has joined a group since it settled, and has another place in that."""
        settled, hints = self.settled, self._hints()
        if settled is None or hints.place is None or hints.place[1] == 1:
            return False
        return _place(hints) != (settled.rank, settled.world_size)

    def begin(self, out_dir: str | None) -> None:
        """A recorder has it. Until `end`, children that are spawned with the same settings join its run."""
        self._recording = repr((self._run_id, out_dir))

    def end(self) -> None:
        if self.settled is not None and heirlooms().get(_KEY, [0])[0] == os.getpid():
            del heirlooms()[_KEY]

    @property
    def has_children(self) -> bool:
        return self._forking is not None

    def bequeath(self) -> Identity:
        """For a child that is about to start. It has another parent, so it could not work this out."""
        self._forking = self.identity()
        return self._forking

    def join(self, host: Identity) -> None:
        """Be a guest of the process that spawned this one."""
        self._host = host

    def carry_on(self, earlier: Origin) -> None:
        """Belong to the launch that `earlier` began in this process."""
        self._alone, self._host = earlier._alone, earlier._host

    def _spawner(self) -> Identity | None:
        if (parent := _multiprocessing_parent()) is None:
            return None
        pid, recording, identity = heirlooms().get(_KEY, (0, "", ()))
        return Identity(*identity) if (pid, recording) == (parent, self._recording) else None


def is_one_of_several() -> bool:
    """Whether something has started this process along with others, as `srun` does."""
    return _place(Hints()) != ALONE


def _place(hints: Hints) -> Place:
    stated = launchers.stated_place()
    # Where each host spawns its own ranks, the variables count hosts.
    if hints.place is not None and (
        not variable("RANK") or stated is None or hints.place[1] > stated.world_size
    ):
        return Place(*hints.place)
    return stated or launchers.scheduled_place() or ALONE


def _siblings(world_size: int, hints: Hints, *, named: bool) -> str | None:
    """The one process that started every rank, if there is one. A run id may join ranks of any parents."""
    if (torchrun := _torchrun(world_size)) is not None:
        return torchrun
    if _multiprocessing_parent() is None:
        return None
    loopback = variable("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    if named:
        certain = loopback and hints.brood is not None
    else:
        certain = loopback or (number("SLURM_JOB_NUM_NODES") or 1) == 1
    return f"{_rendezvous()}, brood {hints.brood}" if certain else None


def _torchrun(world_size: int) -> str | None:
    """If it started every rank: its own temporary folder, above the restart's and the rank's."""
    file = variable("TORCHELASTIC_ERROR_FILE")
    if not file or number("LOCAL_WORLD_SIZE") != world_size:
        return None
    return os.path.dirname(os.path.dirname(os.path.dirname(file)))


def _elastic_id() -> str | None:
    """torchrun restarts a lone process too. That one's children have its variables, but another parent."""
    torchrun = _torchrun(1) if number("TORCHELASTIC_MAX_RESTARTS") else None
    return torchrun and f"job-{_digest(torchrun, processes.parent())[:10]}"


def _job(within: str) -> str:
    if launched := variable("_OTEL_ML_LAUNCH"):
        return launched
    scheduled = launchers.scheduled_job()
    return f"{scheduled} {within}" if scheduled or within else _rendezvous()


def _rendezvous() -> str:
    parent = _multiprocessing_parent()
    if parent is None:
        parent = os.getpid() if launchers.started_the_others() else processes.parent()
    address = f"{variable('MASTER_ADDR')}:{variable('MASTER_PORT')}"
    return f"{address} from {parent} of {processes.start_time(parent)}"


def _multiprocessing_parent() -> int | None:
    multiprocessing: Any = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if hasattr(multiprocessing, "parent_process") else None
    return None if parent is None else int(parent.pid)


def server_master() -> int | None:
    """The process that keeps a web server's workers going, if this is one. It may never import the app."""
    if (parent := _multiprocessing_parent()) is not None:
        target = getattr(sys.modules["multiprocessing"].current_process(), "_target", None)
        return parent if str(getattr(target, "__module__", "")).partition(".")[0] in _SERVERS else None
    if "gunicorn.arbiter" in sys.modules and "gunicorn" in processes.command_line(processes.parent()):
        return processes.parent()
    return None


def heirlooms() -> dict[str, Any]:
    """What `multiprocessing` hands on to this process's children. Unlike a variable, it reaches no others."""
    import multiprocessing

    return getattr(multiprocessing.current_process(), "_config", {})


def _digest(*parts: object) -> str:
    import hashlib  # Not at every start of Python.

    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


_origins: weakref.WeakSet[Origin] = weakref.WeakSet()


def _before_fork() -> None:
    for origin in list(_origins):
        origin.bequeath()


def _after_fork() -> None:
    for origin in list(_origins):
        origin._host, origin._forking, origin.settled = origin._forking, None, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
