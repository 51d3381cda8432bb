"""The tools that `overhead.py` sets beside otel-ml, a file for each, and the two controls."""

import sys
import time
from contextlib import contextmanager, nullcontext
from importlib import import_module

WARM_UP = 3  # Steps before the clock starts.
HISTOGRAM_INTERVAL = 100
PHASES = ("data", "forward", "backward", "optimizer")
_NO_MARK = nullcontext()


def is_due(step):
    return step % HISTOGRAM_INTERVAL == 0


def children_cpu():
    import psutil

    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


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

    def tensors(self, step):
        """The weights and gradients, by name, if their histograms are due."""
        for name, parameter in self.model.named_parameters() if is_due(step) else ():
            yield f"weight/{name}", parameter.detach()
            yield f"gradient/{name}", parameter.grad

    def histograms_in(self, steps):
        return 2 * len(list(self.model.parameters())) * sum(map(is_due, range(steps)))

    def flush(self):
        """Finish all the work that has been put off."""

    def cpu_elsewhere(self):
        """The seconds that the tool's other processes have used."""
        return 0

    def check(self, steps):
        """After the exit, read back what was recorded."""


class Logger(Tool):
    """For a tool that only takes values: the program times its phases, and hands them over with the loss."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.seconds = {}

    @contextmanager
    def phase(self, name):
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start

    def scalars(self, loss):
        return self.seconds | {"loss": loss.item()}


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
    if control := {"nothing": Tool, "planted": Planted}.get(name):
        return control
    # As in a PyTorch user's environment. TensorBoard and smdebug would import these if they could.
    sys.modules.update(tensorflow=None, xgboost=None)
    return import_module(f"peers.{name}").Peer
