import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from otel_ml import FileReader, is_s3, open_run
from otel_ml.collections import Collection, CollectionManager, modes
from otel_ml.store import errors
from otel_ml.store.disk import DiskFolder
from tests.smdebug_oracle import DATA
from tests.store.samples import EPOCH, block, new_writer, weights, write_run, write_step


def test_a_live_run_refreshes(writer, tmp_path):
    write_step(writer, 0)
    run = open_run(tmp_path)
    loss, gradient = run.tensor("loss"), run.tensor("gradient")
    assert (run.steps(), run.collections(), gradient.summary(0).max) == ([0], {}, 6)
    with pytest.raises(errors.StepNotYetAvailable):
        loss.value(2)
    write_step(writer, 2)
    writer.write_collections(CollectionManager({"losses": Collection("losses", "loss")}))
    assert (loss.value(2), gradient.summary(2).max, run.tensor_names(collection="losses")) == (1, 8, ["loss"])
    with pytest.raises(errors.StepUnavailable):
        loss.value(1)
    write_step(writer, 3)
    writer.close()
    assert run.finished
    assert loss.steps() == run.scalars("loss")[0].tolist() == [0, 2, 3]


def test_a_run_can_be_held_still(writer, tmp_path):
    write_step(writer, 0)
    run = open_run(tmp_path)
    run.dynamic_refresh = False
    assert run.steps() == [0]
    write_step(writer, 1)
    assert run.steps() == [0]
    run.refresh()
    assert run.steps() == [0, 1]


def test_waiting_for_a_step(writer, tmp_path):
    write_step(writer, 0)
    run = open_run(tmp_path)
    later = threading.Timer(0.1, write_step, (writer, 1))
    later.start()
    run.wait_for_steps([0, 1], "train")
    assert run.steps() == [0, 1]
    later.join()


def test_a_step_is_complete_once_every_rank_has_it_or_a_later_one(tmp_path):
    first, second = (new_writer(tmp_path, worker=f"worker_{rank}", num_workers=2) for rank in (0, 1))
    for step in range(3):
        write_step(first, step)
    run = open_run(tmp_path)
    assert (run.steps(), run.steps(show_incomplete_steps=True)) == ([], [0, 1, 2])
    second.write_step(modes.TRAIN, 1, 1, 0, tensors={"loss": np.array(9.0)})
    loss = run.tensor("loss")
    assert run.steps() == loss.steps() == [0, 1]
    assert (loss.value(1), loss.values(worker="worker_1")) == (0.5, {1: 9})


def test_one_value_reads_one_record(tmp_path, monkeypatch):
    write_run(tmp_path)
    reads, read_range = [], DiskFolder.read_range
    monkeypatch.setattr(DiskFolder, "read_range", lambda *call: reads.append(call[1:]) or read_range(*call))
    assert np.array_equal(open_run(tmp_path).tensor("weight").value(1), weights(1))
    ((name, _, length),) = reads
    assert name.startswith("events/000000000001/")
    assert length < 200


def test_indexes_from_another_writer(tmp_path):
    write_run(tmp_path)
    for path in tmp_path.glob("index/*/*"):
        index = json.loads(path.read_text())
        path.write_text(
            json.dumps({"extra": {}, "tensor_payload": index["tensor_payload"], "meta": index["meta"]})
        )
    assert open_run(tmp_path).tensor("loss").values("train") == {0: 0, 1: 0.5, 2: 1}


def test_a_missing_folder(tmp_path):
    for action in (open_run, FileReader):
        with pytest.raises(FileNotFoundError, match="nowhere") as caught:
            action(tmp_path / "nowhere")
        assert isinstance(caught.value, errors.RunError)


@pytest.mark.parametrize("name", ["", "notes.txt", "empty"])
def test_a_foreign_folder_or_a_file(tmp_path, name):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="is not a run folder") as caught:
        open_run(tmp_path / name)
    assert isinstance(caught.value, errors.RunError)


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("otel-ml-runs/first/otel", "lies in one: .*first$"),
        ("otel-ml-runs/first/otel/workers/worker_0/steps-000000.bin", "lies in one: .*first$"),
        (".", "the newest run below it is .*first$"),
        ("first", "did you mean otel-ml-runs.first"),
        ("notes.txt", "but a file"),
        ("empty", "it is empty"),
        ("", "path is empty"),
        ("gs://bucket/first", "at gs://bucket/first: only a folder on disk or at s3://"),
    ],
)
def test_a_near_miss_says_what_is_there(tmp_path, monkeypatch, path, said):
    monkeypatch.chdir(tmp_path)
    write_run("otel-ml-runs/first")
    Path("notes.txt").touch()
    Path("empty").mkdir()
    with pytest.raises(errors.RunError, match=said):
        open_run(path)


def test_a_folder_of_runs_names_the_newest(tmp_path):
    shutil.copytree(DATA / "runs/torch_unfinished", tmp_path / "z")
    os.utime(tmp_path / "z", (0, 0))
    for name in "acb":
        write_run(tmp_path / name)
    with pytest.raises(errors.NotARun, match=f"folder of runs.*newest is {tmp_path}/b$"):
        open_run(tmp_path)


def test_is_s3():
    paths = ["s3://a/b/c", "s3://a", Path("/s3")]
    assert list(map(is_s3, paths)) == [(True, "a", "b/c"), (True, "a", ""), (False, None, None)]


def test_data_frames(writer, tmp_path):
    write_step(writer, 0)
    write_step(writer, 1)
    evaluation = block([0], modes.EVAL, 2)
    evaluation.phases["backward"][:] = -1
    writer.append_steps(evaluation)
    run = open_run(tmp_path)
    steps = run.steps_frame()
    assert steps[["mode", "step", "global_step", "failed"]].values.tolist() == [
        ["train", 0, 0, False],
        ["train", 1, 1, True],
        ["eval", 0, 2, False],
    ]
    assert (steps["start"][0].value, steps["duration"][0]) == (EPOCH, 0.01)
    assert steps["phase.backward"].isna().tolist() == [False, False, True]
    assert run.scalars_frame("train")[["name", "value"]].values.tolist() == [["loss", 1], ["loss", 0.5]]
    summaries = run.summaries_frame().set_index(["name", "step"])
    assert summaries["max"]["gradient"].tolist() == summaries["max"]["weight"].tolist() == [6, 7]
    assert run.steps_frame("predict").empty


def test_data_frames_of_smdebugs_runs():
    run = open_run(DATA / "runs/xgboost_all")
    assert run.scalars_frame().query("name == 'train-logloss'")["step"].tolist() == run.steps()
    assert set(run.summaries_frame(collection="labels")["count"]) == {10}
    assert len(run.summaries_frame()) > len(run.steps())
