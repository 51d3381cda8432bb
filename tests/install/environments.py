"""A new Python environment, used from outside the checkout as a user's shell would."""

import fcntl
import json
import os
import subprocess
from pathlib import Path

from requirements.install import CACHE, obtain_python

NO_COMPILER = {"CC": "no-such-compiler"}
AWKWARD = "my wörk 実験"  # In the name of every folder that is installed from, into, or worked in.

_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


class Environment:
    def __init__(self, folder, version, *venv_options):
        self.prefix, self.work = Path(folder, AWKWARD, "env"), Path(folder, AWKWARD, "project")
        self.python = self.prefix / "bin" / "python"
        self.variables = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
        self.search_first(self.prefix / "bin")
        self.work.mkdir(parents=True)
        self.run(_python(version), "-m", "venv", *venv_options, self.prefix)

    def search_first(self, folder):
        self.variables["PATH"] = os.pathsep.join((str(folder), self.variables["PATH"]))

    def run(self, *command, status=0, **variables):
        environment = self.variables | {key: str(value) for key, value in variables.items()}
        result = subprocess.run(
            command, cwd=self.work, env=environment, capture_output=True, encoding="utf-8", timeout=1200
        )
        assert result.returncode == status, f"{command}\n{result.stdout}\n{result.stderr}"
        return result

    def otel_ml(self, *arguments, **options):
        result = self.run("otel-ml", *arguments, **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def json(self, *arguments, **options):
        return json.loads(self.otel_ml(*arguments, "--json", **options).stdout)

    def pip(self, *arguments, **variables):
        return self.run(self.python, "-m", "pip", *arguments, **variables)

    def install(self, *arguments, **variables):
        """With no cached wheel of ours, which may have been built with another compiler."""
        return self.pip("install", "--no-compile", "--no-cache-dir", *arguments, **variables)

    def versions(self):
        return set(self.pip("list", "--format=freeze").stdout.split())

    def write(self, name, text):
        (self.work / name).write_text(text, encoding="utf-8")


def _python(version):
    """Two test processes must not install a missing one at once."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "python.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return obtain_python(version)
