"""A fresh Collector, Jaeger and Prometheus for one measurement."""

import contextlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.backends import servers


@contextlib.contextmanager
def live_backends():
    """Yields the Collector's endpoint, and Prometheus to query."""
    with servers.stack() as stack:
        yield stack.http, stack.prometheus
