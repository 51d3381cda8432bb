"""How much memory the process has, and may have."""

from __future__ import annotations

import errno
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")
# Frameworks have no common type for it, and PyTorch on the CPU raises a plain RuntimeError.
_EXHAUSTED = re.compile(r"OutOfMemory|ResourceExhausted|RESOURCE_EXHAUSTED|out of memory|allocate memory")

_process = lru_cache(maxsize=1)(psutil.Process)


def resident() -> int:
    try:
        return int(_process(os.getpid()).memory_info().rss)
    except (psutil.Error, OSError):  # A sandbox may hide /proc.
        return 0


@lru_cache(maxsize=1)
def limit() -> int:
    """The least of the machine's memory and the limits of the control groups that the process is in."""
    limits = []
    with suppress(psutil.Error, OSError):
        limits.append(psutil.virtual_memory().total)
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path("/sys/fs/cgroup", controllers, path.lstrip("/"))
                for file in (folder / name for folder in (group, *group.parents) for name in _LIMIT_FILES):
                    with suppress(OSError, ValueError):  # No limit is spelled `max`.
                        limits.append(int(file.read_text()))
    return min(limits, default=0)


def ran_out(error: BaseException, message: str) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(f"{type(error).__name__} {message}"))
