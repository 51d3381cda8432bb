import json
import math
import os
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from otel_ml.cli.showing import charts, non_finite
from otel_ml.collections import modes
from otel_ml.store.table import FAILED
from otel_ml.tensors import summarize
from otel_ml_exporters import CollectionMetricExporter
from tests.cli.runs import EPOCH, LOSS, block, writer
from tests.exporters.points import gauge, metrics_data
from tests.smdebug_oracle import DATA


def overview(cli, *arguments):
    status, out, err = cli("show", *arguments, "--json")
    assert (status, err) == (0, "")
    return json.loads(out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def table(cli, *arguments):
    """With runs of spaces made one."""
    status, out, err = cli("show", *arguments)
    assert (status, err) == (0, "")
    assert all(len(line) <= 80 for line in out.splitlines()[:-1])
    return re.sub(" +", " ", out)


def test_json(cli, training_run):
    train_loss = {"count": 200, "first": 2.3, "last": LOSS[-1], "min": LOSS[-1], "max": 2.3}
    eval_loss = {"count": 10, "first": 10, "last": 1, "min": 1, "max": 10}
    assert overview(cli, training_run) == {
        "run_id": "digits",
        "finished": True,
        "workers": ["worker_0"],
        "collections": {
            "biases": ["Net_fc.bias"],
            "gradients": ["gradient/Net_fc.weight"],
            "losses": [],
            "weights": ["Net_fc.weight"],
        },
        "modes": {
            "train": {
                "steps": 200,
                "duration": approx({"sum": 2.04, "p50": 0.01, "p95": 0.01, "p99": 0.01, "max": 0.05}),
                "phases": approx(
                    {"data": 0.2, "forward": 0.6, "backward": 0.8, "checkpoint": 0.04, "other": 0.4}
                ),
            },
            "eval": {
                "steps": 10,
                "duration": approx({"sum": 0.02, "p50": 0.002, "p95": 0.002, "p99": 0.002, "max": 0.002}),
                "phases": approx({"forward": 0.02, "other": 0}),
            },
        },
        "components": {},
        "scalars": {
            "learning_rate": {"count": 200, "first": 0.01, "last": 0.01, "min": 0.01, "max": 0.01},
            "loss": {**train_loss, "modes": {"train": train_loss, "eval": eval_loss}},
        },
    }


def test_table(cli, training_run):
    text = table(cli, training_run)
    assert text.startswith("Run digits: finished\n")
    assert " train 200 2.04 s 10.0 ms 10.0 ms 10.0 ms 50.0 ms\n" in text
    assert re.search(
        r" data 200 ms 1.00 ms 10% █.*\n forward .*\n backward .* 39% █.*\n checkpoint .*\n other ", text
    )
    assert re.search(r" loss 2.30 █.*▁ 0.114 0.114 2.30\n loss \(eval\) 10 ", text)
    assert " learning_rate 0.0100 throughout\n" in text
    assert re.search(r"Weights at step 150\n.*\n Net_fc.weight \S+ 0.250 -\S+ ▁.*█.*▁ \S+ ▄▅▇█\n", text)
    assert re.search(r"Gradients at step 150\n gradient/\* .*\n Net_fc.weight .* █▁▁▁\n", text)
    assert text.endswith(f"Saved in {training_run}\n")
    assert "optimizer" not in text
    assert "Not finite" not in text


@pytest.mark.parametrize("name", sorted(os.listdir(DATA / "runs")))
def test_every_run_of_smdebugs(cli, name):
    expected = json.loads((DATA / "expected" / f"{name}.json").read_text())
    shown = overview(cli, DATA / "runs" / name)
    assert shown["finished"] is (name != "torch_unfinished")
    assert len(shown["workers"]) == len(expected["workers"])
    assert shown["modes"]
    assert all(mode["steps"] > 0 and mode["phases"] == {} for mode in shown["modes"].values())
    assert ("loss" in shown["scalars"]) is (not name.startswith("writer"))
    assert "not timed" in table(cli, DATA / "runs" / name)


@pytest.fixture
def diverged(tmp_path):
    run = writer(tmp_path / "diverged")
    steps = block(modes.TRAIN, [1] * 100, scalars={"loss": [1.0] * 40 + [math.inf] + [math.nan] * 59})
    steps.flags[-1] = FAILED
    run.append_steps(steps)
    for step in range(100):
        gradient = np.array([1.0, math.nan if step >= 37 else 2.0])
        weight = {"w.weight": {"max": math.inf if step >= 38 else 1.0, "prod": math.inf}}
        run.write_step(
            modes.TRAIN, step, step, EPOCH, summaries={"gradient/w": summarize(gradient)}, reductions=weight
        )
    return tmp_path / "diverged"


@pytest.mark.parametrize("budget", [10, 10_000])
def test_what_is_not_finite_is_named_with_its_first_step(cli, diverged, monkeypatch, budget):
    monkeypatch.setattr(non_finite, "_BUDGET", budget)
    text = table(cli, diverged)
    assert (
        " gradient/w train step 37 1 NaN of 2 values\n"
        " w.weight train step 38 its max is Inf\n"
        " loss train step 40 Inf; 60 of 100 steps\n"
    ) in text
    assert ("a sample of their steps" in text) is (budget == 10)
    assert "a sample" not in table(cli, diverged, "--all")
    assert re.search(r" loss 1 ▁+!+ NaN ", text)
    assert "still running" in text
    assert "1 train step ended in an error" in text


def test_json_spells_out_what_is_not_finite(cli, diverged):
    expected = {"count": 100, "first": 1, "last": "NaN", "min": 1, "max": 1, "non_finite": 60}
    assert overview(cli, diverged)["scalars"] == {"loss": expected}


def test_long_lists_are_cut_and_long_names_keep_to_80_columns(cli, tmp_path):
    names = [f"Model_{part}.layers.{n}.self_attention.query.weight" for part in ("a", "b") for n in range(15)]
    run = writer(tmp_path / "big")
    run.write_step(modes.TRAIN, 0, 0, EPOCH, tensors=dict.fromkeys(names, np.array([-1e-100, 1e-100])))
    text = table(cli, tmp_path / "big")
    assert re.findall(r"layers\.(\d+)|\b(\d+)\.self", text)[-1] in {("11", ""), ("", "11")}
    assert "and 18 more (--all lists them)" in text
    assert table(cli, tmp_path / "big", "--all").count("query.weight") == 30


def test_names_cannot_drive_the_terminal(cli, tmp_path):
    name = "a\x1b[2J\n\udc80"
    run = writer(tmp_path / "odd\x1b", run_id=name)
    run.append_steps(block(modes.TRAIN, [2, 2], {name: 1}, {name: [1, math.nan]}))
    run.write_step(modes.TRAIN, 0, 0, EPOCH, summaries={name: summarize(np.array([math.nan]))})
    assert table(cli, tmp_path / "odd\x1b").replace("\n", "").isprintable()
    assert name in overview(cli, tmp_path / "odd\x1b")["scalars"]


def test_steps_are_per_worker_and_attempts_can_be_chosen(cli, tmp_path):
    for launch, steps in (("one", 3), ("two", 5)):
        for worker in ("worker_0", "worker_1"):
            run = writer(tmp_path / "run", launch=launch, worker=worker, num_workers=2)
            run.append_steps(block(modes.TRAIN, [1] * steps))
            run.close()
    assert overview(cli, tmp_path / "run")["modes"]["train"]["steps"] == 5
    assert overview(cli, tmp_path / "run", "--attempt", 1)["modes"]["train"]["steps"] == 3
    assert re.search("2 workers.*attempt 2 of 2", table(cli, tmp_path / "run"))


def test_what_was_recorded_in_no_mode_is_counted_once(cli, tmp_path):
    exporter, train = CollectionMetricExporter(tmp_path / "run"), {"ml.mode": "train"}
    exporter.export(metrics_data(gauge("ml.step.number", 4, train), gauge("ml.loss", 1.0, train)))
    exporter.export(metrics_data(gauge("queue", 7)))
    exporter.shutdown()
    shown = overview(cli, tmp_path / "run")
    assert {name: mode["steps"] for name, mode in shown["modes"].items()} == {"train": 5, "global": 1}
    assert shown["scalars"] == {
        name: {"count": 1, "first": value, "last": value, "min": value, "max": value}
        for name, value in (("loss", 1), ("queue", 7))
    }


def test_an_empty_run(cli, tmp_path):
    writer(tmp_path / "run")
    assert "Nothing is recorded yet." in table(cli, tmp_path / "run")
    assert overview(cli, tmp_path / "run")["modes"] == {}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing\x1b"], "does not exist"),
        (["."], "not a run"),
        ([__file__], "not a run"),
        (["{}", "--attempt", "9"], "no attempt 9"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, training_run, arguments, reason):
    status, out, err = cli("show", *(argument.replace("{}", str(training_run)) for argument in arguments))
    assert (status, out) == (2, "")
    assert re.fullmatch(f"otel-ml: [^\x1b]*{reason}.*\n", err)


@pytest.mark.parametrize(
    ("spike", "line"), [(9, "▁▁▁▁█▁▁▁"), (-9, "████▁███"), (math.nan, "[▄▅]{4}![▄▅]{3}")]
)
def test_thinning_keeps_one_odd_value_among_thousands(spike, line):
    values = np.random.default_rng(0).normal(0, 0.01, 8000)
    values[4321] = spike
    assert re.fullmatch(line, charts.sparkline(values, 8))


def test_a_distribution_runs_from_min_to_max():
    assert charts.distribution(summarize(np.array([-8.0] + [0.0] * 6 + [12.0] * 7)), 4) == "▂▇ █"


@pytest.mark.filterwarnings("error")
@given(st.lists(st.floats(), min_size=1, max_size=30).map(np.array))
def test_charts_take_any_values(values):
    line = charts.sparkline(values, 8)
    assert len(line) == min(8, len(values))
    assert ("!" in line) is (not np.isfinite(values).all())
    assert ("█" in charts.distribution(summarize(values), 8)) is bool(np.isfinite(values).any())
