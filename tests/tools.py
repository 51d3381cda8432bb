"""The outside programs that tests run against. `make tools` installs them in the cache folder."""

import os
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-ml"


def program(folder, name):
    """The path of an installed program. A missing one fails in CI and skips elsewhere."""
    path = CACHE / folder / "bin" / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is missing: run `make tools`")
    return str(path)
