"""Whole programs in the styles of tutorials and services are recorded as they stand.

Each ends by printing what it counted itself, and a `result` that recording must not change.
"""

import gc
import json
import runpy
from pathlib import Path

import pytest
from pytest import approx

from otel_ml.cli import main
from tests.recorded import Recorded, python

TRAINING, SERVING, UNMARKED = (
    {path.stem: path for path in sorted((Path(__file__).parent / kind).glob("*.py"))}
    for kind in ("training", "serving", "unmarked")
)
APART = ("keras_on_torch", "keras_folds", "xgboost_search")  # They set up or reset the whole process.
# A busy machine may set these off.
BY_THE_CLOCK = {"slowdown", "input_bound", "hang", "memory_growth", "slow_component"}
ON = {"OTEL_ML_ENABLED": "true", "OTEL_ML_OUT_DIR": "run"}


def truth_in(printed):
    return json.loads(printed.splitlines()[-1])


def check(recorded, truth, capsys):
    def answer(command):
        main([command, str(recorded.folder), "--json"])
        return json.loads(capsys.readouterr().out)

    shown = answer("show")
    assert {mode: each["steps"] for mode, each in shown["modes"].items()} == truth["steps"]
    assert {name: each["count"] for name, each in shown["components"].items()} == truth.get("calls", {})
    assert shown["finished"]
    assert len(recorded.run.attempts()) == 1
    for key, mode in ("losses", "train"), ("eval_losses", "eval"):
        if key in truth:
            assert recorded.run.scalars("loss", mode, "worker_0")[1] == approx(truth[key], rel=1e-4, abs=1e-6)
    if "batch_size" in truth:
        assert set(recorded.values("batch_size")) == {truth["batch_size"]}
    if "phases" in truth:
        assert set(recorded.phases()) == {*truth["phases"], "other"}
    assert [each for each in answer("check")["findings"] if each["rule"] not in BY_THE_CLOCK] == []


def run_apart(script, folder, *arguments, **variables):
    result = python(script.read_text(), folder, *arguments, **variables)
    assert "internal error" not in result.stderr
    return truth_in(result.stdout), result.stderr


@pytest.mark.parametrize("name", [name for name in TRAINING if name not in APART])
def test_training_under_init(name, record, capsys, monkeypatch, tmp_path, warnings_said):
    def run():
        gc.collect()  # Of earlier optimizers.
        runpy.run_path(str(TRAINING[name]), run_name="__main__")
        return truth_in(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    off = run()
    with record() as recorded:
        assert run() == off
    assert warnings_said() == []
    check(recorded, off, capsys)


@pytest.mark.parametrize("name", APART)
def test_training_by_the_variable(name, capsys, tmp_path):
    truth, _ = run_apart(TRAINING[name], tmp_path, **ON)
    assert truth == run_apart(TRAINING[name], tmp_path)[0]
    check(Recorded(tmp_path / "run"), truth, capsys)


@pytest.mark.parametrize("name", SERVING)
def test_serving_with_and_without_marks(name, capsys, tmp_path):
    off, _ = run_apart(SERVING[name], tmp_path)
    for arguments in (), ("--marked",):
        (folder := tmp_path / str(len(arguments))).mkdir()
        truth, said = run_apart(SERVING[name], folder, *arguments, **ON)
        assert truth["result"] == off["result"]
        assert said.count("otel-ml: ") == 1
        assert ("StandardScaler failed in 2 of 52 calls" in said) == (name == "serve_threads")
        check(Recorded(folder / "run"), truth, capsys)


@pytest.mark.parametrize(
    ("name", "advice"), [("jax_plain", "otel_ml.steps"), ("sklearn_bare", "make_pipeline")]
)
def test_it_says_why_nothing_was_recorded(name, advice, tmp_path):
    _, said = run_apart(UNMARKED[name], tmp_path, **ON)
    assert said.count("otel-ml: nothing was recorded") == 1
    assert advice in said
    assert not (tmp_path / "run").exists()
    assert "otel-ml" not in run_apart(UNMARKED[name], tmp_path, **ON, OTEL_ML_QUIET="true")[1]


def test_a_process_that_only_imports_says_nothing(tmp_path):
    assert "otel-ml" not in python("import jax, sklearn.pipeline, xgboost", tmp_path, **ON).stderr
