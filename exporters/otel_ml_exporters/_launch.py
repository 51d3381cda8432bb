"""Which run an exporter belongs to, when no recorder is there to say."""

from __future__ import annotations

import os
import re
import time
import zlib
from typing import NamedTuple

from otel_ml._faults import warn_once


class Launch(NamedTuple):
    run_id: str
    key: str  # The same on all ranks of one launch, and on no other.
    rank: int
    world_size: int


def identify() -> Launch:
    rank, world_size, run_id = _number("RANK", 0), _number("WORLD_SIZE", 1), _given_run_id()
    if rank == 0 and world_size <= 1:
        key = os.urandom(8).hex()
        return Launch(run_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{key[:4]}", key, 0, 1)
    rendezvous = f"{_variable('MASTER_ADDR')}:{_variable('MASTER_PORT')} from {os.getppid()}"
    job = run_id or _variable("SLURM_JOB_ID") or rendezvous
    key = f"{job} {_variable('TORCHELASTIC_RESTART_COUNT')} {_variable('SLURM_RESTART_COUNT')}"
    return Launch(run_id or f"job-{_checksum(job)}", _checksum(key), rank, max(world_size, rank + 1))


def chosen_folder(out_dir: str | os.PathLike[str] | None) -> str | None:
    """The argument or else the variable, in a spelling that is the same for the same folder."""
    path = os.fsdecode(out_dir or _variable("OTEL_ML_OUT_DIR"))
    if not path:
        return None
    if re.match(r"s3://[^/]", path):
        return path.rstrip("/")
    if "://" in path or "\0" in path:
        key = "out_dir" if out_dir else "OTEL_ML_OUT_DIR"
        raise ValueError(f"{key} must be a folder or s3://bucket/prefix, not {path!r}")
    return os.path.abspath(os.path.expanduser(path))


def _given_run_id() -> str:
    run_id = _variable("OTEL_ML_RUN_ID")
    if run_id in (".", "..") or not run_id.isprintable() or {"/", "\\"} & set(run_id):
        warn_once("run id", f"OTEL_ML_RUN_ID must be usable as one folder name, so {run_id!r} is ignored")
        return ""
    return run_id


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str, default: int) -> int:
    text = _variable(name)
    return int(text) if text.isascii() and text.isdigit() else default


def _checksum(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
