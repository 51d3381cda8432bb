"""The tools that `overhead.py` sets beside otel-ml, a file for each, and the two controls."""

import time
from contextlib import nullcontext
from importlib import import_module

WARM_UP = 3  # Steps before the clock starts.
HISTOGRAM_INTERVAL = 100
PHASES = ("data", "forward", "backward", "optimizer")
_NO_MARK = nullcontext()


class Tool:
    """Records nothing. Its subclasses are timed from one `flush` to the next: not their set-up or exit."""

    def __init__(self, model, criterion, optimizer, folder):
        self.model, self.criterion, self.optimizer, self.folder = model, criterion, optimizer, folder

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def step(self):
        return _NO_MARK

    def phase(self, name):
        return _NO_MARK

    def log(self, step, loss):
        pass

    def flush(self):
        """Finish all the work that has been put off."""

    def cpu_elsewhere(self):
        """The seconds that the tool's other processes have used."""
        return 0

    def check(self, steps):
        """After the exit, read back what was recorded."""


class Planted(Tool):
    """Spins for 1% of the thread's time, which the method must be able to see."""

    until = None

    def log(self, step, loss):
        now = time.thread_time_ns()
        self.until = now + (now - (self.until or now)) // 100
        while time.thread_time_ns() < self.until:
            pass


def tool_named(name):
    """A peer is imported only by the program that uses it."""
    return {"nothing": Tool, "planted": Planted}.get(name) or import_module(f"peers.{name}").Peer
