"""Takes from a starting Linux interpreter what another system lacks. It is no stand-in for the real one."""

import ctypes
import errno
import faulthandler
import multiprocessing
import os
import signal
import sys
import time

TICK = 15_625_000  # Of Windows' CPU clocks, in nanoseconds.


def macos():
    _remove(os, "sched_getaffinity", "sched_setaffinity")
    _remove(time, "pthread_getcpuclockid")
    sys.addaudithook(_hide_proc)
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")


def windows():
    macos()
    _remove(os, "fork", "forkpty", "register_at_fork", "killpg", "setsid", "pread", "pwrite", "writev")
    _remove(os, "O_NOFOLLOW", "statvfs", "getloadavg", "fchmod")
    _remove(signal, "SIGKILL", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGPIPE", "SIGALRM", "SIGXFSZ", "SIGBUS")
    _remove(signal, "pthread_sigmask", "pthread_kill", "siginterrupt", "setitimer", "alarm")
    _remove(time, "clock_gettime", "clock_gettime_ns")
    _remove(faulthandler, "register", "unregister")
    sys.modules.update(dict.fromkeys(("fcntl", "otel_ml.recording._sigterm")))
    ctypes.PyDLL = lambda name: os.fspath(name)  # There, no library stands for the process: a TypeError.
    exact = time.thread_time_ns
    time.thread_time_ns = lambda: exact() // TICK * TICK


def forkserver():
    """Linux from Python 3.14 on."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("forkserver")


def _remove(module, *names):
    for name in names:
        delattr(module, name)


def _hide_proc(event, arguments):
    if event == "open" and isinstance(path := arguments[0], str) and path.startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
