import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from otel_ml import FileReader, open_run
from otel_ml.collections import Collection, CollectionManager, modes
from otel_ml.store import disk, errors, event_parser, events
from otel_ml.store.destination import DiskDestination
from otel_ml.store.writer import RunWriter
from otel_ml.tensors import Buckets, summarize
from tests.store.samples import block, new_writer, snapshot, weights, write_run, write_step


def test_a_writer_with_nothing_to_write_leaves_nothing(tmp_path):
    writer = new_writer(tmp_path / "run")
    writer.start()
    writer.write_step(modes.TRAIN, 0, 0, 0)
    writer.flush()
    writer.close()
    assert writer.location == str(tmp_path / "run")
    assert not os.listdir(tmp_path)
    with pytest.raises(OSError, match="closed"):
        write_step(writer, 0)


def test_everything_comes_back(tmp_path):
    write_run(tmp_path)
    run = open_run(tmp_path)
    assert (run.run_id, run.finished, run.hyperparameters) == ("run", True, {"lr": 0.1})
    assert run.collection("weights").tensor_names == {"weight"}
    assert np.array_equal(run.tensor("weight").value(2, "train"), weights(2))
    gradient = run.tensor("gradient")
    assert gradient.reduction_values(2) == {("min", False): -2, ("mean", True): 2}
    assert (gradient.shape(2), gradient.summary(2, mode="train")) == ((3, 4), summarize(weights(2)))
    assert list(run.otlp("spans")) == [{"step": step} for step in range(3)]
    assert not list(tmp_path.rglob("*.tmp"))


@given(
    arrays.arrays(
        st.sampled_from(["?", "u1", "i4", "i8", "f2", "f4", "f8", "c16"]),
        arrays.array_shapes(min_dims=0, max_side=6),
    ),
    st.text(min_size=1),
    st.sampled_from(modes),
    st.integers(0, 10**12 - 1),
)
def test_any_record_comes_back_bit_for_bit(array, name, mode, step):
    pieces = events.encode_tensor(name, events.storable(array), events.stamp(mode, step // 2, step, 0))
    for _ in ("parsed", "remembered"):
        (event,) = event_parser.parse(b"".join(pieces))
        assert (event.name, event.step, event.mode, event.mode_step) == (name, step, mode, step // 2)
        assert (event.data.dtype, event.data.shape) == (array.dtype, array.shape)
        assert event.data.tobytes() == array.tobytes()


def test_a_large_tensor_and_an_undecodable_name(writer, tmp_path):
    large = np.random.default_rng(0).random(400_000)
    writer.write_step(modes.TRAIN, 0, 0, 0, tensors={"\udc80": large, "after": np.ones(1)})
    assert np.array_equal(open_run(tmp_path).tensor("\udc80").value(0), large)
    assert [record[2].size for record in FileReader(*tmp_path.glob("events/*/*")).read_tensors()] == [
        400_000,
        1,
    ]


@pytest.mark.parametrize(
    "value",
    [
        np.array([None]),
        np.array(["2020"], "M8[Y]"),
        np.zeros(1, "f4,f4"),
        np.broadcast_to(np.float32(0), (2**30,)),
    ],
)
def test_a_value_that_cannot_be_stored_costs_one_warning_and_nothing_else(writer, tmp_path, caplog, value):
    for step in (0, 1):
        writer.write_step(modes.TRAIN, step, step, 0, tensors={"bad": value, "good": np.ones(1)})
    assert open_run(tmp_path).tensor_names() == ["good"]
    assert ["'bad' was not saved" in message for message in caplog.messages] == [True]


def test_summaries_alone_stay_out_of_smdebugs_files(writer, tmp_path):
    writer.write_collections(CollectionManager({"weights": Collection("weights", "weight")}))
    summaries = {"weight": summarize(weights(0)), "other": summarize(np.zeros(0))}
    writer.write_step(modes.EVAL, 3, 10, 0, shapes={"weight": (3, 4)}, summaries=summaries)
    assert sorted(os.listdir(tmp_path)) == ["collections", "otel"]
    run = open_run(tmp_path)
    assert (run.tensor_names(), run.summary_names(), run.modes()) == ([], ["other", "weight"], [modes.EVAL])
    assert run.summary_names(collection="weights") == ["weight"]
    weight = run.tensor("weight")
    assert (weight.steps("eval"), weight.steps(), weight.workers(10)) == ([3], [10], ["worker_0"])
    assert (weight.shape(10), weight.summary(3, "eval")) == ((3, 4), summaries["weight"])
    assert run.tensor("other").summary(10) == summaries["other"]
    with pytest.raises(errors.TensorUnavailableForStep):
        weight.value(10)


def test_summaries_of_any_size_and_number(writer, tmp_path):
    small = summarize(np.array([1j, -2, np.nan, np.inf, 0]))
    summaries = {f"t{n}": small._replace(zero_count=n) for n in range(1100)}
    for count in (255, 256, 2**16, 2**32, 2**50):
        summaries[f"count {count}"] = small._replace(count=count, negative=Buckets(-8000, (1, 0, count)))
    writer.write_step(modes.TRAIN, 0, 0, 0, summaries=summaries)
    run = open_run(tmp_path)
    assert {name: run.tensor(name).summary(0) for name in run.summary_names()} == summaries


def test_a_step_written_again_is_merged_and_a_live_reader_notices(writer, tmp_path):
    write_step(writer, 0)
    write_step(writer, 1)
    run = open_run(tmp_path)
    for value in (7, 8):
        assert run.steps() == [0, 1]
        writer.write_step(modes.TRAIN, 0, 0, 0, tensors={"gradient": np.full(2, value)}, shapes={"loss": ()})
        run.refresh()
        assert run.tensor("gradient").value(0).tolist() == [value] * 2
    assert run.tensor("gradient").reduction_value(0, "min") == run.tensor("loss").value(0) == 0
    assert json.loads(next(tmp_path.glob("index/*/000000000000_*")).read_text())["shape_payload"] == []


def test_a_global_step_has_one_mode(writer, tmp_path):
    write_step(writer, 0)
    before = snapshot(tmp_path)
    with pytest.raises(OSError, match="already holds step 0 of mode TRAIN"):
        writer.write_step(modes.EVAL, 0, 0, 0, tensors={"loss": np.ones(1)})
    with pytest.raises(OSError, match="cannot be saved"):
        writer.write_step(modes.EVAL, -1, 1, 0, tensors={"loss": np.ones(1)})
    assert snapshot(tmp_path) == before


def test_hyperparameters_add_up(writer, tmp_path):
    writer.write_hyperparameters({"lr": 1, "betas": [0.9, 0.99]})
    writer.write_hyperparameters({"lr": 2, "path": tmp_path})
    assert open_run(tmp_path).hyperparameters == {"lr": 2, "betas": [0.9, 0.99], "path": str(tmp_path)}


def test_threads_and_segments(writer, tmp_path, monkeypatch):
    monkeypatch.setattr(DiskDestination, "segment_bytes", 1000)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda step: write_step(writer, step), range(100)))
    run = open_run(tmp_path)
    assert (
        run.steps()
        == run.step_table().steps.tolist()
        == run.tensor("gradient").summary_steps()
        == [*range(100)]
    )
    assert len(list(tmp_path.glob("otel/workers/worker_0/steps-*"))) > 10


def test_the_folder_is_fixed_before_the_script_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = new_writer("run")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write_step(writer, 0)
    assert writer.location == str(tmp_path / "run")


def test_a_shared_writer_closes_with_its_last_holder(tmp_path):
    first, second = (RunWriter.shared(path, run_id="run", launch="x") for path in (tmp_path, f"{tmp_path}/"))
    first.append_line("spans", "{}")
    first.close()
    second.append_line("metrics", "{}\n")
    run = open_run(tmp_path)
    assert (run.attempts(), run.finished, list(run.otlp("metrics"))) == ([1], False, [{}])
    second.close()
    assert run.finished
    third = RunWriter.shared(tmp_path, run_id="run", launch="x")
    third.append_line("spans", "{}")
    third.close()
    assert run.attempts() == [1, 2]


def test_a_forked_child_leaves_its_parents_files_alone(tmp_path):
    code = """
import os, sys, pytest
from otel_ml.store.writer import RunWriter
from tests.store.samples import write_step

parent = RunWriter.shared(sys.argv[1], run_id="run", launch="x")
write_step(parent, 0)
if not (pid := os.fork()):
    pytest.raises(OSError, write_step, parent, 1)
    parent.flush()
    parent.close()
    child = RunWriter.shared(sys.argv[1], run_id="run", launch="x", worker="worker_0-1")
    write_step(child, 2)
    child.close()
    sys.exit()
assert not os.waitpid(pid, 0)[1]
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    run = open_run(tmp_path)
    assert not run.finished
    assert [run.step_table(worker=worker).steps.tolist() for worker in run.workers()] == [[0], [2]]


def test_a_removed_folder_is_not_written_again_even_if_another_run_takes_it(tmp_path):
    writer = new_writer(tmp_path / "run")
    write_step(writer, 0)
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(OSError, match="was removed"):
        write_step(writer, 1)
    write_run(tmp_path / "run", finished=False)
    before = snapshot(tmp_path)
    for action in (lambda: write_step(writer, 2), writer.close):
        with pytest.raises(OSError, match="was removed"):
            action()
    assert snapshot(tmp_path) == before


def test_a_full_disk_costs_only_what_did_not_fit(writer, tmp_path, monkeypatch, caplog):
    def write_half(descriptor, pieces):
        os.write(descriptor, b"".join(pieces)[:30])
        raise OSError(errno.ENOSPC, "No space left on device")

    write_step(writer, 0)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "_write", write_half)
        with pytest.raises(OSError, match="No space"):
            writer.append_steps(block([1]))
        with pytest.raises(OSError, match="No space"):
            writer.write_step(modes.TRAIN, 1, 1, 0, tensors={"loss": np.ones(1)})
    write_step(writer, 2)
    run = open_run(tmp_path)
    assert run.steps() == run.step_table().steps.tolist() == [0, 2]
    assert not caplog.records
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("worker", ["../up", "a/b", "..", "", "a\\b", "a\n", "w" * 200])
def test_a_worker_name_cannot_be_a_path(tmp_path, worker):
    with pytest.raises(ValueError, match="worker's name"):
        new_writer(tmp_path, worker=worker)


def test_device_names_and_tensor_names_like_paths_stay_inside(tmp_path):
    device = "/job:worker/replica:0/task:0/device:GPU:1"
    writer = new_writer(tmp_path / "run", worker=device)
    writer.write_step(modes.TRAIN, 0, 0, 0, tensors={"../../../up": np.ones(1)})
    writer.append_steps(block([0]))
    writer.close()
    run = open_run(tmp_path / "run")
    assert (run.workers(), run.tensor_names(), run.finished) == ([device], ["../../../up"], True)
    assert os.listdir(tmp_path) == ["run"]
