"""The outside programs that tests run against. `make tools` installs them in the cache folder."""

import contextlib
import os
import socket
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-ml"


def program(folder, name):
    """The path of an installed program. A missing one fails in CI and skips elsewhere."""
    path = CACHE / folder / "bin" / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is missing: run `make tools`")
    return str(path)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
