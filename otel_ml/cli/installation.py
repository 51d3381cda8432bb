"""How otel-ml has been installed: whether Python starts it, and whether that broke a framework's pins."""

from __future__ import annotations

import enum
import os
import site
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

# Put on PYTHONPATH, it starts otel-ml in a Python that does not read the `.pth` file.
STARTUP_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup_path")

_PTH_FILE = "otel_ml_startup.pth"
_PROBE_SECONDS = 30
_PROBE = """
import sys, importlib.util
sys.path = [folder for folder in sys.path if folder]
found = "MANUAL" if importlib.util.find_spec("otel_ml") else "ABSENT"
print("AUTOMATIC" if "otel_ml.adapters.startup" in sys.modules else found)
"""


class StartUp(enum.Enum):
    AUTOMATIC = "OTEL_ML_ENABLED=true switches it on"
    MANUAL = (
        "OTEL_ML_ENABLED has no effect, because otel-ml is not in a site-packages folder: "
        "use `otel-ml run` or `otel_ml.init()`"
    )
    ABSENT = "otel-ml is not installed"


def start_up(python: str = sys.executable) -> StartUp:
    """What OTEL_ML_ENABLED does in this Python. Unless that is plain to see, it is started and asked."""
    if os.path.dirname(python) == os.path.dirname(sys.executable) and _is_pth_file_read():
        return StartUp.AUTOMATIC
    environment = {**os.environ, "OTEL_ML_ENABLED": "true", "OTEL_SDK_DISABLED": "true"}
    with suppress(OSError, subprocess.SubprocessError, LookupError):
        answer = subprocess.run(
            [python, "-c", _PROBE],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
        )
        return StartUp[answer.stdout.split()[-1].decode("latin-1")]
    return StartUp.MANUAL


def _is_pth_file_read() -> bool:
    folders = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    return any(os.path.exists(os.path.join(folder, _PTH_FILE)) for folder in folders)


def broken_pins(distributions: Iterable[str]) -> Iterator[str]:
    """pip ignores what installed packages require, so our OTLP exporters can move a framework's protobuf."""
    for name in distributions:
        for wanted, installed in _unmet_requirements(name):
            yield f'{name} needs {wanted}, but {installed} is installed. Try: pip install otel-ml "{wanted}"'


def _unmet_requirements(distribution: str) -> Iterator[tuple[str, str]]:
    from importlib import metadata

    try:
        from packaging.requirements import Requirement
    except ImportError:  # TensorFlow, whose pins are the ones at risk, always brings it.
        return
    for line in metadata.requires(distribution) or ():
        with suppress(ValueError, metadata.PackageNotFoundError):
            pin = Requirement(line)
            if pin.marker is None or pin.marker.evaluate({"extra": ""}):
                installed = metadata.version(pin.name)
                unmet = [each for each in pin.specifier if not each.contains(installed, prereleases=True)]
                if unmet:
                    yield pin.name + ",".join(sorted(map(str, unmet))), installed
