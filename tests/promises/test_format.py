"""A run folder written by a release opens, whole, in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import otel_ml
from otel_ml.cli import main
from otel_ml.store import layout
from tests.promises import freeze
from tests.recorded import points_in, spans_in
from tests.smdebug_oracle import run_in_smdebug

SAMPLES = sorted(Path(__file__).parent.glob("format-*"))
INCIDENTAL = {"ml.gc.duration", "finding"}  # Whether a run has these depends on the moment.


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request):
    return request.param


@pytest.fixture
def folder(sample, tmp_path):
    """A copy, so that a faulty reader cannot change the sample."""
    return shutil.copytree(sample / "run", tmp_path / "moved")


def noted(sample, name):
    return json.loads((sample / f"{name}.json").read_text(encoding="utf-8"))


def lost(old, new, at=""):
    """Where `new` does not have what `old` has. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in lost(old[key], new.get(key, ...), f"{at}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [
            place for i, pair in enumerate(zip(old, new, strict=True)) for place in lost(*pair, f"{at}/{i}")
        ]
    same = new == pytest.approx(old, rel=1e-9, nan_ok=True) if isinstance(old, float) else new == old
    return [] if same else [at]


def test_every_format_version_has_a_sample():
    assert {each.name for each in SAMPLES} == {f"format-{n}" for n in range(1, layout.VERSION + 1)}


def test_the_sample_is_as_it_was_written(sample):
    assert freeze.checksums(sample / "run") == noted(sample, "checksums")


def test_it_opens_whole_and_is_left_unchanged(sample, folder, warnings_said):
    assert lost(noted(sample, "contents"), freeze.contents(folder)) == []
    assert warnings_said() == []
    assert freeze.checksums(folder) == noted(sample, "checksums")


def test_show_says_what_it_said(sample, folder):
    assert lost(noted(sample, "shown"), freeze.shown(folder)) == []


@pytest.mark.parametrize(
    "kind", ["steps-*", "undecided*", "summaries-*", "notes-*", "spans-*", "metrics-*", "hyper*"]
)
def test_the_loss_of_any_kind_of_file_would_be_noticed(sample, folder, kind):
    for path in folder.glob(f"attempts/3/otel/workers/*/{kind}"):
        path.unlink()
    assert lost(noted(sample, "contents"), freeze.contents(folder))


@pytest.mark.parametrize("rank", [0, 1])
def test_it_holds_what_its_program_computed(folder, rank):
    run, worker = otel_ml.open_run(folder, attempt=1), f"worker_{rank}"
    assert run.scalars("loss", worker=worker)[1].tolist() == [1 / (step + 1) + rank for step in range(21)]
    assert run.scalars("accuracy", "eval", worker)[1].tolist() == [0, 0.25, 0.5]
    assert run.tensor("weight").value(20, "train", worker).tolist() == [[-40, -20, 0], [20, 40, 60]]
    assert run.tensor("weight").summary(10, "train", worker).mean == 5
    assert run.tensor("slope").reduction_value(10, "l1", "train", worker) == 11 + rank
    assert run.hyperparameters == {"lr": 0.5, "données": ["é"]}


def test_it_holds_how_its_programs_ended(folder):
    failed, killed = otel_ml.open_run(folder, attempt=2), otel_ml.open_run(folder, attempt=3)
    assert np.isnan(failed.scalars("loss")[1]).tolist() == [False] * 6 + [True] * 2
    assert [note.data["error"] for note in failed.notes("failure")] == ["ValueError"]
    assert killed.scalars("loss")[1].tolist() == failed.scalars("loss")[1][:6].tolist()
    assert not killed.finished


def test_check_finds_its_nan(folder):
    finding = freeze.printed("check", folder, "--attempt", 2)["findings"][0]
    assert finding.keys() >= {"rule", "mode", "step", "worker", "subject", "evidence", "advice"}
    assert (finding["rule"], finding["mode"], finding["step"]) == ("non_finite", "train", 6)


def test_compare_finds_where_two_attempts_agree(folder):
    answer = freeze.printed("compare", folder, folder, "--attempts", 2, 3)
    assert answer.keys() >= {
        "a",
        "b",
        "failed",
        "hyperparameters",
        "modes",
        "components",
        "losses",
        "tensors",
    }
    assert lost({"steps_compared": 6, "first_difference": None}, answer["losses"]) == []


@pytest.mark.parametrize("attempt", "123")
@pytest.mark.parametrize(
    "command", ["report", "export --to csv", "export --to perfetto", "export --to tensorboard"]
)
def test_the_commands_that_write_files_take_it(folder, tmp_path, warnings_said, command, attempt):
    out = tmp_path / "out"
    assert main([*command.split(), str(folder), "--attempt", attempt, "--out", str(out)]) == 0
    assert sum(path.stat().st_size for path in (out, *out.rglob("*")) if path.is_file()) > 500
    assert warnings_said() == []


def test_a_new_launch_adds_an_attempt_and_keeps_the_old_ones(sample, folder):
    with otel_ml.init(folder, quiet=True), otel_ml.step():
        otel_ml.save_scalar("loss", 7)
    assert otel_ml.open_run(folder).scalars("loss")[1].tolist() == [7]
    assert lost(noted(sample, "contents"), freeze.contents(folder)) == []


def test_smdebug_opens_it(folder):
    code = """
        from smdebug.trials import create_trial
        print(create_trial(".").tensor("weight").value(20, worker="worker_1").tolist())
    """
    assert json.loads(run_in_smdebug(code, cwd=folder).splitlines()[-1]) == [[-40, -20, 0], [20, 40, 60]]


def names_in(folder):
    """Of all that the two finished attempts hold, each with what it belongs to."""
    for run in (otel_ml.open_run(folder, attempt) for attempt in (1, 2)):
        yield from (("tensor", name) for name in (*run.tensor_names(), *run.summary_names()))
        yield from (("scalar", name) for name in run.scalar_names())
        for span in spans_in(run.otlp("spans")):
            yield from ((span["name"], each["key"]) for each in span["attributes"])
            yield from (("resource", each["key"]) for each in span["resource"]["attributes"])
            yield from ((e["name"], each["key"]) for e in span.get("events", ()) for each in e["attributes"])
        for point in points_in(run.otlp("metrics")):
            yield from ((point["metric"], point["kind"], each["key"]) for each in point["attributes"])


def test_its_programs_still_give_the_same_signals(folder, tmp_path):
    freeze.record(tmp_path / "today", killed=False)
    promised = {each for each in names_in(folder) if each[0] not in INCIDENTAL}
    assert {("train step", "ml.loss"), ("ml.loss", "gauge", "ml.mode")} <= promised
    assert promised - set(names_in(tmp_path / "today")) == set()
