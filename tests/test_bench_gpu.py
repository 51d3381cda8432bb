"""`make bench-gpu`, on a machine with no GPU that has only torch, NumPy and the OpenTelemetry SDK."""

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

from tests.recorded import ROOT


def link_packages(names, folder):
    """These and what they require."""
    waiting, seen = list(names), set()
    while waiting:
        try:
            package = metadata.distribution(waiting.pop())
        except metadata.PackageNotFoundError:  # The CPU build of torch does without some.
            continue
        if package.name not in seen:
            seen.add(package.name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__", *os.listdir(folder)}:
                (folder / top).symlink_to(package.locate_file(top))
            required = map(Requirement, package.requires or ())
            waiting += [
                each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""})
            ]


def test_it_runs_from_a_bare_checkout_and_says_what_it_could_not_check(tmp_path):
    checkout, packages = tmp_path / "checkout", tmp_path / "packages"
    for name in ("otel_ml", "exporters/otel_ml_exporters", "benchmarks/gpu"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    shutil.copy(ROOT / "pyproject.toml", checkout)
    packages.mkdir()
    link_packages(["torch", "numpy", "opentelemetry-sdk"], packages)
    result = subprocess.run(
        [sys.executable, "-S", "-m", "benchmarks.gpu", "--cpu"],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(packages)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "host kernel numpy" in result.stdout and "psutil is missing" in result.stdout
    verdicts = re.findall(r"^(ok|simulated|NOT MADE) +([\w ]+):", result.stdout, re.MULTILINE)
    assert [name for verdict, name in verdicts if verdict != "simulated"] == ["memory", "overhead"]
    assert len(verdicts) == 9 and "No check was made on a GPU" in result.stdout
