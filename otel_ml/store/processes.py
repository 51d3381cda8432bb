"""What the operating system says of other processes. psutil is imported late, as start-up loads this."""

from __future__ import annotations

import os
import sys
from contextlib import suppress


def parent() -> int:
    """On Windows, a virtual environment's `python.exe` is a go-between that starts the real one."""
    pid = os.getppid()
    if sys.platform == "win32" and getattr(sys, "_base_executable", sys.executable) != sys.executable:
        import psutil

        with suppress(psutil.Error, OSError):
            return int(psutil.Process(pid).ppid())
    return pid


def command_line(pid: int) -> str:
    import psutil

    with suppress(psutil.Error, OSError):
        return " ".join(psutil.Process(pid).cmdline())
    return ""


def start_time(pid: int) -> int | None:
    """In any unit. Process ids come round again, and in a container they are the same every time."""
    if sys.platform == "linux":  # There psutil's answer moves with the clock, so ranks could disagree.
        with suppress(OSError, IndexError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[19])
    else:
        import psutil

        with suppress(psutil.Error, OSError):
            return int(psutil.Process(pid).create_time() * 1000)
    return None
