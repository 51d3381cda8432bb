"""`otel-ml compare`: what differs, the status, and bad input."""

import json
import math
import shutil

import numpy as np
import pytest

from otel_ml.collections import modes
from otel_ml.tensors import summarize
from tests.cli.runs import EPOCH, LOSS, block, weights, writer
from tests.recorded import ROOT

SMDEBUG = ROOT / "tests/data/smdebug/runs"
PHASES = {"data": 1, "forward": 3, "backward": 6}


@pytest.fixture
def make(tmp_path):
    def write(name, loss=LOSS, phases=PHASES, hyperparameters=None, tensor=weights, raw=False):
        run = writer(tmp_path / name)
        run.write_hyperparameters(hyperparameters or {"lr": 0.1})
        run.append_steps(block(modes.TRAIN, [sum(phases.values())] * len(loss), phases, {"loss": loss}))
        for step in range(0, len(loss), 50):
            values = {"Net_a.weight": weights(0), "Net_b.weight": tensor(step)}
            summaries = {name: summarize(value) for name, value in values.items()}
            run.write_step(modes.TRAIN, step, step, EPOCH, tensors=values if raw else {}, summaries=summaries)
        run.close()
        return tmp_path / name

    return write


def compared(cli, *arguments):
    status, out, _ = cli("compare", *arguments, "--json")
    return status, json.loads(out, parse_constant=pytest.fail)


def changed_from(step, factor):
    return np.where(np.arange(len(LOSS)) >= step, LOSS * factor, LOSS)


def test_equal_runs_are_said_to_agree(cli, make):
    status, out, err = cli("compare", make("a"), make("b"))
    assert (status, err) == (0, "")
    assert out.startswith("B is no slower than A, beyond the noise.\n\n")
    assert "The losses agree at the 200 steps" in out
    assert "The tensors agree at the 4 steps" in out


def test_hyperparameters_that_differ_are_listed_by_their_paths(cli, make):
    shared = {"seed": 1, "missing": math.nan}
    first = make("a", hyperparameters={**shared, "model": {"depth": 4, "width": 8}, "old": None})
    second = make("b", hyperparameters={**shared, "model": {"depth": 6, "width": 8}, "new": [math.inf]})
    status, found = compared(cli, first, second)
    assert status == 1
    assert found["hyperparameters"] == {
        "model.depth": {"a": 4, "b": 6},
        "new": {"b": ["Infinity"]},
        "old": {"a": None},
    }
    assert ["model.depth", "4", "6"] in map(str.split, cli("compare", first, second).out.splitlines())


@pytest.mark.parametrize(
    ("factor", "value"), [(1.0001, LOSS[73] * 1.0001), (math.nan, "NaN"), (math.inf, "Infinity")]
)
def test_the_first_step_at_which_the_losses_part(cli, make, factor, value):
    status, found = compared(cli, make("a"), make("b", loss=changed_from(73, factor)))
    parting = found["losses"]["first_difference"]
    assert (status, parting["step"], parting["agreed_until"]) == (1, 73, 72)
    assert (parting["a"], parting["b"]) == (LOSS[73], value)


def test_rounding_shared_nans_and_a_shorter_run_are_no_parting(cli, make):
    diverged = changed_from(100, math.nan)
    assert cli("compare", make("a", loss=diverged), make("b", loss=diverged[:150] * (1 + 1e-7))).status == 0


def test_the_tolerance_can_be_set(cli, make):
    runs = make("a"), make("b", loss=changed_from(73, 1 + 1e-7))
    assert "train step 73" in cli("compare", *runs, "--tolerance", "0").out


def test_a_tensor_that_parts_is_named_though_the_losses_agree(cli, make):
    second = make("b", tensor=lambda step: weights(step) * (1.01 if step >= 100 else 1))
    status, found = compared(cli, make("a"), second)
    parting = found["tensors"]["first_difference"]
    assert (status, found["losses"]["first_difference"]) == (1, None)
    assert [parting[key] for key in ("name", "step", "agreed_until", "others")] == [
        "Net_b.weight",
        100,
        50,
        [],
    ]


def test_saved_values_are_compared_element_by_element(cli, make):
    """Reversing a tensor changes none of its statistics."""
    second = make("b", tensor=lambda step: weights(step)[:: -1 if step == 50 else 1].copy(), raw=True)
    parting = compared(cli, make("a", raw=True), second)[1]["tensors"]["first_difference"]
    assert (parting["name"], parting["step"], parting["figure"]) == ("Net_b.weight", 50, "element [0]")


@pytest.mark.parametrize(("limit", "status"), [("5%", 1), ("19.5", 1), ("25%", 0)])
def test_the_limit_is_a_share_of_the_whole_step(cli, make, limit, status):
    outcome = cli("compare", make("a"), make("b", phases={**PHASES, "data": 3}), "--fail-over", limit)
    assert outcome.status == status
    assert outcome.out.startswith("B's train step is 20% slower, mostly in data.")


def test_with_a_limit_only_time_fails(cli, make):
    second = make("b", loss=LOSS * 2, hyperparameters={"lr": 1}, phases={**PHASES, "backward": 3})
    status, found = compared(cli, make("a"), second, "--fail-over", "0%")
    assert (status, found["failed"]) == (0, False)
    backward = found["modes"]["train"]["phases"]["backward"]
    assert backward == pytest.approx({"a": 0.006, "b": 0.003, "beyond_noise": -0.003, "verdict": "faster"})


def test_a_limit_cannot_be_passed_by_having_no_times(cli, make):
    status, _, err = cli("compare", make("a"), make("b", loss=LOSS[:3]), "--fail-over", "5%")
    assert status == 2
    assert "--fail-over needs times" in err


@pytest.mark.parametrize("limit", ["fast", "-5%", "nan", "inf%", ""])
def test_a_bad_limit_is_refused(cli, training_run, limit):
    status, _, err = cli("compare", training_run, training_run, f"--fail-over={limit}")
    assert status == 2
    assert "such as 5%" in err


def test_a_missing_run_is_named(cli, training_run):
    status, out, err = cli("compare", training_run, "nowhere")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "nowhere" in err


def test_two_attempts_of_one_folder(cli, make):
    make("a")
    folder = make("a", loss=changed_from(9, 2))
    assert cli("compare", folder, folder).status == 0
    assert "part ways at train step 9" in cli("compare", folder, folder, "--attempts", 1, 2).out


def test_an_empty_live_run_gives_what_can_be_said(cli, training_run, tmp_path):
    writer(tmp_path / "empty").close(finished=False)
    status, out, _ = cli("compare", training_run, tmp_path / "empty")
    assert status == 0
    assert "There are no times to compare." in out
    assert "(unfinished)" in out
    assert "no losses in common" in out


def test_damage_costs_only_what_it_hit(cli, make, warnings_said):
    first, second = make("a"), make("b", loss=changed_from(9, 2))
    (file,) = second.rglob("summaries-*.bin")
    file.write_bytes(file.read_bytes()[:-50])
    status, found = compared(cli, first, second)
    assert (status, found["losses"]["first_difference"]["step"]) == (1, 9)
    assert found["tensors"] == {"steps_compared": 3, "first_difference": None}
    assert "is damaged" in warnings_said()[0]


def test_names_cannot_act_on_the_terminal(cli, make):
    name = "\x1b[2J\x07"
    second = make(name, hyperparameters={name: name}, phases={**PHASES, name: 9})
    out = cli("compare", make("a"), second).out
    assert out.count("\\x1b[2J\\x07") == 5
    assert all(line.isprintable() for line in out.split("\n"))


@pytest.mark.parametrize("run", sorted(path.name for path in SMDEBUG.iterdir()))
def test_smdebugs_runs_agree_with_their_copies(cli, run, tmp_path):
    status, found = compared(cli, SMDEBUG / run, shutil.copytree(SMDEBUG / run, tmp_path / run))
    assert status == 0
    assert found["tensors"]["steps_compared"] > 0


def test_smdebugs_values_agree_with_its_reductions_of_them(cli):
    status, found = compared(cli, SMDEBUG / "torch_modes", SMDEBUG / "torch_reductions")
    assert (status, found["tensors"]["steps_compared"]) == (0, 2)
