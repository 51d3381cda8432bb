"""Keras takes its backend as it is imported, so each of the others needs a process."""

import os
import subprocess
import sys

import pytest

from tests.recorded import ROOT


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_fit_on(backend, tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"--basetemp={tmp_path}/t",
        "tests/adapters/keras/test_fit.py",
        "tests/adapters/keras/test_evidence.py",
    ]
    environment = os.environ | {"KERAS_BACKEND": backend}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-5000:]
