import json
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


def test_a_program_that_records_nothing_is_told_so(tmp_path):
    (tmp_path / "idle.py").write_text("print('done')")
    result = otel_ml(tmp_path, "run", "idle.py")
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert result.stderr.startswith("otel-ml: nothing was recorded") and "otel_ml.steps" in result.stderr


@pytest.mark.parametrize(
    "launcher",
    [
        "import subprocess, sys; subprocess.run([sys.executable, 'train.py'])",
        "import subprocess, sys; subprocess.Popen([sys.executable, 'train.py'])",
        "import otel_ml; list(otel_ml.steps([1])); otel_ml.init('another')",
    ],
    ids=["child", "child that outlives it", "earlier run"],
)
def test_it_is_not_told_so_if_something_else_may_have_recorded(tmp_path, launcher):
    (tmp_path / "launch.py").write_text(launcher)
    said = otel_ml(tmp_path, "run", "launch.py").stderr
    assert "saved" in said and "nothing was recorded" not in said


def test_a_misspelt_name_is_told_once_and_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_ML_OUTDIR", "elsewhere")
    monkeypatch.setenv("OTEL_ML_DISABLED_ADAPTERS", "Keras,scikit-learn,pytorh,zzz")
    (tmp_path / "launch.py").write_text(
        "import subprocess, sys; subprocess.run([sys.executable, 'train.py'])"
    )
    said = otel_ml(tmp_path, "run", "-o", "run", "launch.py").stderr
    doctor = otel_ml(tmp_path, "doctor", "--json")
    variable, close, far = warnings = json.loads(doctor.stdout)["warnings"]
    assert variable.startswith("OTEL_ML_OUTDIR") and variable.endswith("did you mean OTEL_ML_OUT_DIR?")
    assert "'pytorh'" in close and close.endswith("did you mean pytorch?")
    assert "'zzz'" in far and "the adapters are torch, " in far
    assert all(said.count(each) == doctor.stderr.count(each) == 1 for each in warnings)
    assert (doctor.returncode, Recorded(tmp_path / "run").counts) == (0, {"train": 4})
