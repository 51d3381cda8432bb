"""Make this checkout's otel-ml usable with nothing installed or built."""

import importlib.machinery
import importlib.util
import os
import re
import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def use(folder):
    """Call it before otel_ml is imported. Returns what the reader should know."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]  # The defaults are what is checked, and nothing is sent anywhere.
    if "otel_ml" in sys.modules:
        raise SystemExit("otel-ml was switched on as Python started: unset OTEL_ML_ENABLED")
    _declare_entry_points(folder / "otel_ml-0.dist-info")
    sys.path[:0] = map(str, (ROOT, ROOT / "exporters", folder))
    if importlib.util.find_spec("psutil") is not None:
        return []
    sys.modules["psutil"] = _blind_psutil()
    return ["psutil is missing, so the process's own memory and threads are not recorded"]


def _declare_entry_points(folder):
    """A run folder's exporters are found by them."""
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    groups = re.findall(r"^\[project\.entry-points\.(.+)\]\n((?:.+\n)+)", project, re.MULTILINE)
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: otel-ml\nVersion: 0\n")
    declared = "".join(f"[{group}]\n{lines}" for group, lines in groups)
    (folder / "entry_points.txt").write_text(declared.replace('"', ""))


def _blind_psutil():
    """It answers as the real one does in a sandbox that hides /proc."""

    class Error(Exception):
        pass

    def refuse(*args):
        raise Error("psutil is not installed")

    class Process:
        def __init__(self, pid=None):
            self.cpu_times = os.times

        def __getattr__(self, name):
            return refuse

    module = types.ModuleType("psutil")
    module.__spec__ = importlib.machinery.ModuleSpec("psutil", None)
    vars(module).update(Error=Error, Process=Process, virtual_memory=refuse)
    return module
