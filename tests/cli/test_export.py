import csv
import json
import math
import os
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.util.tensor_util import make_ndarray

from otel_ml.collections import modes
from otel_ml_exporters import CollectionSpanExporter
from tests.cli.runs import EPOCH, LOSS, MS, block, weights, writer
from tests.exporters.points import RESOURCE
from tests.smdebug_oracle import DATA

FORMATS = ["tensorboard", "perfetto", "csv"]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_tensorboard_loads_the_scalars(cli, training_run):
    for _ in range(2):
        assert cli("export", training_run, "--to", "tensorboard").out.startswith("Wrote first-tensorboard\n")
    train = EventAccumulator("first-tensorboard/train").Reload()
    assert [event.step for event in train.Scalars("loss")] == list(range(200))
    assert [event.value for event in train.Scalars("loss")] == approx(LOSS)
    assert train.Scalars("loss")[0].wall_time == approx(EPOCH / 1e9 + 0.01, abs=1e-4)
    assert [(event.step, event.value) for event in train.Scalars("seconds/phase/checkpoint")] == [
        (199, approx(0.04))
    ]
    assert len(EventAccumulator("first-tensorboard/eval").Reload().Scalars("loss")) == 10


def test_tensorboards_histogram_plugin_gets_the_true_counts(cli, training_run):
    cli("export", training_run, "--to", "tensorboard", "--out", "out")
    loaded = EventMultiplexer(size_guidance={"tensors": 0}).AddRunsFromDirectory("out").Reload()
    assert "gradients/gradient/Net_fc.weight" in loaded.PluginRunToTagToContent("histograms")["train"]
    events = loaded.Tensors("train", "weights/Net_fc.weight")
    assert [event.step for event in events] == [0, 50, 100, 150]
    left, right, counts = make_ndarray(events[-1].tensor_proto).T
    assert (left[0], right[-1]) == approx((weights(150).min(), weights(150).max()))
    assert counts.tolist() == np.histogram(weights(150), [-math.inf, *right[:-1], math.inf])[0].tolist()


@pytest.mark.parametrize("name", sorted(os.listdir(DATA / "runs")))
def test_every_run_of_smdebugs(cli, name):
    assert cli("export", DATA / "runs" / name, "--to", "tensorboard", "--out", "board").status == 0
    loaded = EventMultiplexer().AddRunsFromDirectory("board").Reload().Runs()
    assert loaded
    assert all(run["tensors"] for run in loaded.values())
    assert cli("export", DATA / "runs" / name, "--to", "csv", "--out", "tables").status == 0
    assert rows("tables/summaries.csv") or rows("tables/reductions.csv")
    status, _, err = cli("export", DATA / "runs" / name, "--to", "perfetto")
    assert (status, "no timeline" in err, sorted(os.listdir())) == (2, True, ["board", "tables"])


def test_csv(cli, training_run):
    cli("export", training_run, "--to", "CSV", "--out", "a/b")
    steps = rows("a/b/steps.csv")
    assert len(steps) == 210
    assert steps[0] == {
        "worker": "worker_0",
        "mode": "train",
        "step": "0",
        "global_step": "0",
        "start": "1800000000.0",
        "duration": "0.01",
        "failed": "0",
        "skipped": "0",
        "phase.data": "0.001",
        "phase.forward": "0.003",
        "phase.backward": "0.004",
        "phase.checkpoint": "",
        "phase.other": "0.002",
    }
    losses = [row for row in rows("a/b/scalars.csv") if (row["name"], row["mode"]) == ("loss", "train")]
    assert [float(row["value"]) for row in losses] == LOSS.tolist()
    summary = rows("a/b/summaries.csv")[3]
    assert (summary["collection"], summary["name"], summary["step"]) == ("weights", "Net_fc.weight", "150")
    assert float(summary["std"]) == approx(weights(150).std())
    assert float(rows("a/b/reductions.csv")[3]["value"]) == weights(150).max()


def test_no_name_becomes_a_formula(cli, tmp_path):
    names = ["=1+1", " +1", "-1", "@SUM(A1)", "\t=1", 'a";=1']
    run = writer(tmp_path / "run")
    run.append_steps(block(modes.TRAIN, [1], scalars=dict.fromkeys(names, -1)))
    run.write_step(modes.TRAIN, 0, 0, EPOCH, tensors={"=t": np.ones(2)}, reductions={"=t": {"=op": 1}})
    cli("export", tmp_path / "run", "--to", "csv", "--out", ".")
    found = {row["name"]: row["value"] for row in rows("scalars.csv")}
    assert found == dict.fromkeys(["'=1+1", "' +1", "'-1", "'@SUM(A1)", "\\t=1", 'a";=1'], "-1.0")
    assert [(row["name"], row["reduction"]) for row in rows("reductions.csv")] == [("'=t", "'=op")]


def span(name, start, end, **attributes):
    times = {"start_time": EPOCH + start * MS, "end_time": EPOCH + end * MS}
    return ReadableSpan(
        name, trace.SpanContext(1, 2, False), resource=RESOURCE, attributes=attributes, **times
    )


def timeline(cli, folder):
    assert cli("export", folder, "--to", "perfetto", "--out", "trace.json").status == 0
    text = Path("trace.json").read_text()
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))["traceEvents"]


def test_perfetto_has_every_step_and_every_span_on_tracks_where_they_nest(cli, tmp_path, caplog):
    run = writer(tmp_path / "run")
    run.append_steps(block(modes.TRAIN, [10, 20], {"forward": [4, -1]}, {"loss": [0.5, math.nan]}))
    exporter = CollectionSpanExporter(_writer=run)
    exporter.export([span("forward", 1, 5, number=2**40, odd=math.nan), span("earlier", -1, 3)])
    run.append_line("spans", '{"resourceSpans": [{"scopeSpans": [{"spans": [3]}]}]}')
    exporter.export([span("parent", 0, 10), span("straddling", 8, 12)])
    exporter.export([span("late", 4, 9), span("last", 30, 40)])
    exporter.export([span("in a gap", 15, 20)])
    events = timeline(cli, tmp_path / "run")

    slices = [event for event in events if event["ph"] == "X"]
    assert [(each["ts"], each["dur"], each["args"]) for each in slices if each["name"] == "train step"] == [
        (1000, 10_000, {"step": 0, "forward ms": 4, "other ms": 6}),
        (11_000, 20_000, {"step": 1, "other ms": 20}),
    ]
    spans = {each["name"]: each for each in slices[2:]}
    assert sorted(spans) == ["earlier", "forward", "in a gap", "last", "late", "parent", "straddling"]
    assert spans["forward"]["tid"] == spans["parent"]["tid"]
    assert spans["in a gap"]["tid"] == spans["last"]["tid"]
    assert spans["forward"]["args"] == {"number": 2**40, "odd": "NaN", "trace_id": f"{1:032x}"}
    for one, other in combinations(sorted(slices, key=lambda each: each["ts"]), 2):
        assert (
            one["tid"] != other["tid"]
            or not other["ts"] < one["ts"] + one["dur"] < other["ts"] + other["dur"]
        )
    assert [(event["ts"], event["args"]) for event in events if event["ph"] == "C"] == [
        (11_000, {"train": 0.5})
    ]
    assert ["spans-000000.jsonl is damaged" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("out", ["run", "run/otel/run.json", "link/new", "s3://bucket/out"])
def test_the_run_is_never_written_to(cli, training_run, to, out):
    shutil.copytree(training_run, "run")
    os.symlink("run", "link")
    before = files(".")
    status, _, err = cli("export", "run", "--to", to, "--out", out)
    assert (status, "--out" in err) == (2, True)
    assert files(".") == before


def test_a_run_that_is_named_like_a_mode_is_safe(cli, training_run):
    shutil.copytree(training_run, "train")
    before = files("train")
    assert cli("export", "train", "--to", "tensorboard", "--out", ".").status == 2
    assert files("train") == before


def test_no_link_leads_out_of_the_target(cli, training_run, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/kept").write_text("kept")
    os.symlink(tmp_path / "outside/kept", "steps.csv")
    os.symlink(tmp_path / "outside", "train")
    assert cli("export", training_run, "--to", "csv", "--out", ".").status == 0
    assert cli("export", training_run, "--to", "tensorboard", "--out", ".").status == 2
    assert files(tmp_path / "outside") == {tmp_path / "outside/kept": b"kept"}


def test_a_file_is_no_folder_and_a_folder_takes_the_file(cli, training_run):
    Path("notes").write_text("kept")
    status, _, err = cli("export", training_run, "--to", "csv", "--out", "notes")
    assert (status, "must be a folder" in err, Path("notes").read_text()) == (2, True, "kept")
    assert cli("export", training_run, "--to", "perfetto", "--out", ".").out.startswith("Wrote ./trace.json")
