"""Record a half. Each group of cases has a process, so that it imports only its own framework, and once."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import cases

GROUPS = ("torch", "keras", "tabular", "memory", "ranks")
QUIET = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
QUIET |= {"TF_CPP_MIN_LOG_LEVEL": "3", "KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def record_half(half, root, groups, only):
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as meeting_place:

        def start(group, **variables):
            command = [sys.executable, "-m", __name__, half, group, root.resolve(), only, meeting_place]
            ours = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
            return subprocess.Popen(command, env=ours | QUIET | variables, cwd=Path(__file__).parents[2])

        waiting = [start("memory")] if "memory" in groups else []  # It mostly sleeps.
        statuses = [start(group).wait() for group in groups if group not in ("memory", "ranks")]
        statuses += [each.wait() for each in waiting]
        if "ranks" in groups:  # Alone, or the rank that shares its core would really be a straggler.
            ranks = [start("ranks", RANK=n, LOCAL_RANK=n, WORLD_SIZE="2", **LOOPBACK) for n in "01"]
            statuses += [each.wait() for each in ranks]
        return any(statuses)


def record_group(half, group, root, only, meeting_place):
    table, rank, meet = importlib.import_module(f"{__package__}.{group}_cases").CASES, 0, lambda: None
    if group == "ranks":
        from torch import distributed

        rank, meet = int(os.environ["RANK"]), distributed.barrier
        distributed.init_process_group("gloo", f"file://{meeting_place}/ranks", rank=rank, world_size=2)
    for case in cases.spread(half, table):
        if only in case.name:
            if not rank:
                shutil.rmtree(Path(root, f"{group}-{case.name}"), ignore_errors=True)
            meet()
            cases.record(case, half, group, Path(root), writes=not rank)


if __name__ == "__main__":
    record_group(*sys.argv[1:])
