import os
import subprocess
import sys

import pytest

from tests.recorded import Recorded

SCRIPT = """
import sys, numpy, otel_ml
for _ in otel_ml.steps(range(4)):
    otel_ml.save_tensor("weight", numpy.ones(2))
print(__name__, sys.argv[1:])
sys.exit(3)
"""


def otel_ml(cwd, *arguments):
    (cwd / "train.py").write_text(SCRIPT)
    command = [os.path.join(os.path.dirname(sys.executable), "otel-ml"), *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"], ["--", sys.executable, "train.py"]])
def test_the_program_runs_as_itself_and_is_recorded(tmp_path, program):
    options = ["--out", "run", "--collections", "weights,biases", "--save-interval", "3"]
    result = otel_ml(tmp_path, "run", *options, *program, "--out", "theirs", "-m", "--", "-h")
    assert (result.returncode, result.stdout) == (3, "__main__ ['--out', 'theirs', '-m', '--', '-h']\n")
    assert list(Recorded(tmp_path / "run").run.tensor("weight").values()) == [0, 3]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "needs a script"),
        (["missing.py"], "missing.py"),
        (["--", "no-such-command"], "no-such-command"),
        (["--save-interval", "often", "train.py"], "--save-interval"),
        (["--out", "ftp://host/run", "train.py"], "--out"),
    ],
)
def test_bad_input_is_named_and_nothing_runs(tmp_path, arguments, named):
    result = otel_ml(tmp_path, "run", *arguments)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert named in result.stderr


def test_a_shell_script_needs_no_dashes_and_gets_the_usual_signals(tmp_path):
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\nyes | head -1\nexec {sys.executable} train.py\n")
    (tmp_path / "job.sh").chmod(0o755)
    result = otel_ml(tmp_path, "run", "-o", "run", "./job.sh")
    assert (result.returncode, result.stdout) == (3, "y\n__main__ []\n") and "pipe" not in result.stderr
    assert Recorded(tmp_path / "run").counts == {"train": 4}
