"""Whole programs in the styles of tutorials and research code are recorded as they stand.

Each script knows nothing of us, and ends by printing what it counted: for each mode, the scalars of every
step. Where only a convention could tell evaluation from prediction, `inference` is the number of both.
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytest import approx

from otel_ml.cli import main
from tests.recorded import Recorded, python, warnings_in

SCRIPTS = {path.stem: path for path in sorted((Path(__file__).parent / "scripts").glob("*.py"))}
# Their libraries keep state for the whole process.
APART = ("lightning_manual", "lora_accelerate", "trainer_subclass", "with_fabric")
BY_THE_CLOCK = {"slowdown", "input_bound", "hang", "memory_growth"}  # A busy machine may set these off.
TRAINED = {
    "with_fabric": {"Sequential"},
    "lora_accelerate": {"LlamaForCausalLM"},
    "sac": {"Actor", "Critic", "Critic#2", "Adam"},
    "dqn": {"QNetwork"},
    "ppo": {"Agent"},
    "diffusion": {"Denoiser"},
    "seq2seq": {"Encoder", "Decoder"},
}


def check(name, recorded, printed, capsys):
    truth, counts = json.loads(printed.splitlines()[-1]), recorded.counts
    if (inference := truth.pop("inference", None)) is not None:
        assert counts.get("eval", 0) + counts.get("predict", 0) == inference
        counts = {mode: count for mode, count in counts.items() if mode in truth}
    assert counts == {mode: len(next(iter(scalars.values()))) for mode, scalars in truth.items()}
    for mode, scalars in truth.items():
        for scalar, values in scalars.items():
            assert recorded.values(scalar, mode) == approx(values, rel=1e-5), (mode, scalar)
    if name in TRAINED:
        gradients = recorded.run.tensor_names(collection="gradients")
        assert {each.removeprefix("gradient/").split("_")[0] for each in gradients} == TRAINED[name]
    main(["check", str(recorded.folder), "--json"])
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert [each for each in findings if each["rule"] not in BY_THE_CLOCK] == []


def results(name, capsys):
    """All that it printed, the weights that it kept, and where it left the random generator."""
    variables = runpy.run_path(str(SCRIPTS[name]), run_name="__main__")
    models = [each for each in variables.values() if isinstance(each, torch.nn.Module)]
    weights = [each.tolist() for model in models for each in model.state_dict().values()]
    return capsys.readouterr().out, weights, torch.get_rng_state().tolist()


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in APART])
def test_under_init(name, record, capsys, monkeypatch, tmp_path, warnings_said):
    monkeypatch.chdir(tmp_path)
    off = results(name, capsys)
    with record() as recorded:
        assert results(name, capsys) == off
    assert warnings_said() == []
    check(name, recorded, off[0], capsys)


@pytest.mark.parametrize("name", APART)
def test_by_the_variable(name, capsys, tmp_path):
    source = SCRIPTS[name].read_text()
    off, on = (
        python(source, tmp_path),
        python(source, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run"),
    )
    assert on.stdout.splitlines()[-1] == off.stdout.splitlines()[-1]
    assert warnings_in(on) == []
    check(name, Recorded(tmp_path / "run"), on.stdout, capsys)


def test_by_the_launcher(capsys, tmp_path):
    command = [sys.executable, "-m", "otel_ml", "run", "--out", "run", SCRIPTS["char_gpt"]]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=300)
    check("char_gpt", Recorded(tmp_path / "run"), result.stdout, capsys)
