"""What launchers and schedulers tell a process through its variables: its rank, and its job."""

from __future__ import annotations

import os
from typing import NamedTuple

_MPI_PLACES = (
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
# Each is the same on all ranks of one `mpirun` or `horovodrun`, whatever their hosts.
_MPI_JOBS = (
    *("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PMI_JOBID"),
    *("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
)
_SCHEDULED_JOBS = ("SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch script, and the shell of `salloc`.


class Place(NamedTuple):
    rank: int
    world_size: int


ALONE = Place(0, 1)


def stated_place() -> Place | None:
    """By `RANK` and `WORLD_SIZE`, which are set for this very process."""
    rank, world_size = number("RANK"), number("WORLD_SIZE")
    if rank is None and world_size is not None and (local := number("LOCAL_RANK")) is not None:
        rank = None if number("NODE_RANK") else local  # On later hosts, only the process group can tell.
    return None if rank is None else Place(rank, max(world_size or 1, rank + 1))


def scheduled_place() -> Place | None:
    """By TensorFlow's cluster, Horovod, MPI or Slurm. A lone process inherits such variables too."""
    if variable("JPY_PARENT_PID") or variable("JPY_SESSION_NAME"):
        return None
    places = (_in_cluster(), *(_place(*names) for names in _MPI_PLACES), _in_slurm())
    return next((each for each in places if each is not None and each.world_size > 1), None)


def scheduled_job() -> str:
    return next(filter(None, map(variable, _SCHEDULED_JOBS)), "")


def launch_within_job(world_size: int) -> str:
    """Tells apart the launches of one job. Blank unless whatever started the ranks says."""
    if cluster := _cluster():
        import json

        return json.dumps(cluster[0], sort_keys=True)
    found = [variable(name) for name in _MPI_JOBS] if _mpi_size() == world_size else []
    if any(found):
        return " ".join(found)
    # Where each host has an `srun` or a daemon of its own, the step is not the same for all.
    if (slurm := _in_slurm()) is not None and slurm.world_size == world_size:
        return _slurm_step()
    return "" if variable("TORCHELASTIC_RUN_ID") == "none" else variable("TORCHELASTIC_RUN_ID")


def restarts() -> str:
    """Each host's torchrun counts only its own ranks' failures, so with several the counts may differ."""
    on_one_host = (number("GROUP_WORLD_SIZE") or 1) == 1
    return f"{variable('SLURM_RESTART_COUNT')} {variable('TORCHELASTIC_RESTART_COUNT') * on_one_host}"


def started_the_others() -> bool:
    """Lightning's first rank runs the script again for each other one, with variables that it sets itself."""
    if variable("RANK") or variable("LOCAL_RANK") != "0":
        return False
    try:
        with open("/proc/self/environ", "rb") as file:
            return b"\0LOCAL_RANK=" not in b"\0" + file.read()
    except OSError:
        return bool(variable("NODE_RANK"))


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def number(name: str) -> int | None:
    text = variable(name)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None


def _place(rank_name: str, size_name: str) -> Place | None:
    rank, size = number(rank_name), number(size_name)
    return Place(rank, size) if rank is not None and size is not None and rank < size else None


def _mpi_size() -> int | None:
    return next((place.world_size for names in _MPI_PLACES if (place := _place(*names))), None)


def _in_slurm() -> Place | None:
    """Only `srun` starts tasks. A batch script and a terminal have a task's variables, and are alone."""
    step = _slurm_step()
    special = step.startswith("-") or (
        step.isdecimal() and len(step) < 20 and int(step) >= _FIRST_SPECIAL_STEP
    )
    in_script = not step and (variable("ENVIRONMENT") == "BATCH" or variable("SLURM_TASKS_PER_NODE"))
    if special or in_script or variable("SLURM_PTY_PORT"):
        return None
    sizes = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    return _place("SLURM_PROCID", next(filter(variable, sizes), sizes[0]))


def _slurm_step() -> str:
    return variable("SLURM_STEP_ID") or variable("SLURM_STEPID")


def _in_cluster() -> Place | None:
    """The chief comes first. Parameter servers and evaluators do not train, and nobody waits for them."""
    if (found := _cluster()) is None:
        return None
    jobs, task = found
    members = [
        (kind, index) for kind in ("chief", "master", "worker") for index in range(len(jobs.get(kind, ())))
    ]
    return Place(members.index(task), len(members)) if task in members else None


def _cluster() -> tuple[dict[str, list[str]], tuple[str, int]] | None:
    if not (text := variable("TF_CONFIG")):
        return None
    import json  # Not at every start of Python.

    try:
        config = json.loads(text)
        jobs = {kind: list(addresses) for kind, addresses in config["cluster"].items()}
        return jobs, (config["task"]["type"], int(config["task"].get("index", 0)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        return None
