"""FSDP2 and tensor parallelism on four real ranks, under one torchrun."""

import numpy as np
import pytest
from pytest import approx

import otel_ml
from otel_ml.cli import main
from otel_ml.store.fingerprints import compare
from otel_ml.tensors import reduce
from tests.ranks.launching import told, torchrun
from tests.ranks.sharded import DELAY, KEPT_STEP, REDUCTIONS
from tests.recorded import Recorded

WORKERS = [f"worker_{rank}" for rank in range(4)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    torchrun(folder, "tests.ranks.sharded", ranks=4)
    return folder


def wholes(folder, name):
    with np.load(folder / f"{name}.npz") as saved:
        assert len(saved) == 8
        return dict(saved)


def assert_is_summary_of(summary, whole):
    expected = otel_ml.summarize(whole)
    assert summary[:3] + summary[6:] == expected[:3] + expected[6:]
    assert summary[3:6] == approx(expected[3:6], rel=1e-12, abs=1e-15)


def test_recording_adds_no_collective_and_changes_no_result(folder):
    for rank in range(4):
        assert told(folder, "fsdp", rank) == told(folder, "raw", rank) == told(folder, "unrecorded", rank)
        assert told(folder, "fsdp", rank)["collectives"] > 8


@pytest.mark.parametrize("name", ["fsdp", "raw", "scaled", "hybrid", "tensor", "both"])
def test_shards_merge_into_the_whole_tensors_summary(folder, name):
    run = otel_ml.open_run(folder / name)
    assert (run.workers(), run.finished) == (WORKERS, True)
    for tensor, whole in wholes(folder, name).items():
        assert_is_summary_of(run.tensor(tensor).summary(KEPT_STEP), whole)
        assert run.tensor(tensor).shape(KEPT_STEP) == whole.shape
        assert run.tensor(tensor).steps() == [0, KEPT_STEP]
        assert run.tensor(tensor).reduction_value(KEPT_STEP, "max") == whole.max()


@pytest.mark.parametrize("name", ["raw", "hybrid", "tensor"])
def test_raw_shards_make_the_whole_value(folder, name):
    run = otel_ml.open_run(folder / name)
    for tensor, whole in wholes(folder, name).items():
        assert np.array_equal(run.tensor(tensor).value(KEPT_STEP), whole)


def test_reductions_are_the_whole_tensors(folder):
    tensor = otel_ml.open_run(folder / "reduced").tensor("Net_fc2.weight")
    found = {
        "abs_" * of_abs + op: value for (op, of_abs), value in tensor.reduction_values(KEPT_STEP).items()
    }
    assert found == approx(reduce(wholes(folder, "reduced")["Net_fc2.weight"], REDUCTIONS), rel=1e-5)


def test_a_worker_has_its_own_shard_and_labels_it_so(folder):
    recorded = Recorded(folder / "fsdp")
    tensor = recorded.run.tensor("Net_fc2.weight")
    assert tensor.sharded and [tensor.summary(0, worker=each).count for each in WORKERS] == [8, 8, 8, 0]
    assert {point["ml.tensor.part"] for point in recorded.points("ml.tensor.gradients")} == {"shard"}
    assert not list(recorded.run.notes("fingerprint"))


def test_copies_of_a_shard_or_a_whole_are_exported_once(folder):
    assert otel_ml.open_run(folder / "hybrid").tensor("Net_fc1.weight").workers(0) == WORKERS[:2]
    run = otel_ml.open_run(folder / "tensor")
    assert run.tensor("Net_fc2.bias").workers(0) == WORKERS[:1] and not run.tensor("Net_fc2.bias").sharded
    assert {(len(each.workers), each.parameters, each.odd, each.declared) for each in compare(run)} == {
        (4, 1, (), True)
    }


@pytest.mark.parametrize("name", ["fsdp", "scaled", "hybrid", "tensor", "both"])
def test_no_rank_takes_its_shards_norm_for_the_whole(folder, name):
    run = otel_ml.open_run(folder / name)
    norm = np.sqrt(sum((each**2).sum() for key, each in wholes(folder, name).items() if "gradient" in key))
    for worker in (None, *WORKERS):
        steps, values = run.scalars("grad_norm", worker=worker)
        assert values[steps == KEPT_STEP].tolist() in ([], [approx(norm, rel=1e-5)])


def test_any_placements_merge_and_what_is_incomplete_says_so(folder):
    run, whole = otel_ml.open_run(folder / "by_hand"), np.arange(35, dtype=np.float32).reshape(5, 7) - 9
    for name in ("grid", "twice", "repeated"):
        assert_is_summary_of(run.tensor(name).summary(0), whole)
        assert np.array_equal(run.tensor(name).value(0), whole)
    for tensor in map(run.tensor, ("terms", "missed")):
        assert tensor.summary_steps() == [] and tensor.summary(0, worker="worker_0").count
        for ask in (tensor.summary, tensor.value):
            with pytest.raises(otel_ml.TensorUnavailableForStep, match="does not make the whole"):
                ask(0)
    assert main(["show", str(folder / "by_hand")]) == 0


def test_waiting_for_gathers_and_reduces_is_told_from_work(folder):
    run = otel_ml.open_run(folder / "slow")
    tables = [run.step_table(worker=worker) for worker in WORKERS]
    own = [np.median(table.durations - table.phases["wait"]) / 1e9 for table in tables]
    assert max(own[:3]) < own[3] - DELAY / 2
    assert min(np.median(table.phases["wait"]) for table in tables[:3]) > 0.6 * DELAY * 1e9
