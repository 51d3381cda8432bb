"""A fresh Collector, Jaeger and Prometheus for one measurement."""

import contextlib
import sys
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))

from tests.backends import servers


@contextlib.contextmanager
def live_backends():
    """Yields the Collector's endpoint, and Prometheus to query."""
    with servers.stack() as stack:
        yield stack.http, stack.prometheus


def collector_cpu(stack):
    """The seconds that the Collector of a `servers.stack` has used, without Jaeger's and Prometheus's."""
    return sum(psutil.Process(stack.processes[-1].pid).cpu_times()[:2])
