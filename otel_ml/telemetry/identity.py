"""Who is recording: the run, its launch and this process's place in it."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Identity:
    run_id: str
    launch: str  # The same on all ranks of one launch, and on no other.
    rank: int = 0
    world_size: int = 1
    child: int | None = None  # The process id of a child that a rank forked.

    @property
    def worker(self) -> str:
        return f"worker_{self.rank}" + ("" if self.child is None else f"-{self.child}")

    @property
    def first(self) -> bool:
        return self.rank == 0 and self.child is None

    def forked(self) -> Identity:
        return replace(self, child=os.getpid())


def identify(run_id: str | None, environ: Mapping[str, str] = os.environ) -> Identity:
    """Work out the identity from the environment alone, so that ranks agree without talking."""
    rank, world_size = _number(environ, "RANK", 0), _number(environ, "WORLD_SIZE", 1)
    if rank == 0 and world_size <= 1:
        launch = os.urandom(8).hex()
        return Identity(run_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{launch[:4]}", launch)
    job = run_id or _job(environ)
    launch = _digest(job, environ.get("TORCHELASTIC_RESTART_COUNT"), environ.get("SLURM_RESTART_COUNT"))
    return Identity(run_id or f"job-{_digest(job)[:10]}", launch, rank, max(world_size, rank + 1))


def program_name() -> str:
    """`train` for `python train.py` and for `python -m train`."""
    path = sys.argv[0] if getattr(sys, "argv", None) else ""
    stem = os.path.splitext(os.path.basename(path))[0]
    if stem == "__main__":
        stem = os.path.basename(os.path.dirname(path))
    return stem if stem and not stem.startswith("-") else "python"


def _job(environ: Mapping[str, str]) -> str:
    if launched := environ.get("_OTEL_ML_LAUNCH"):
        return launched
    if scheduled := environ.get("SLURM_JOB_ID"):
        return f"slurm {scheduled}"
    return f"{environ.get('MASTER_ADDR')}:{environ.get('MASTER_PORT')} from {os.getppid()}"


def _number(environ: Mapping[str, str], key: str, default: int) -> int:
    text = environ.get(key, "").strip()
    return int(text) if text.isascii() and text.isdigit() else default


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
