"""DDP on two real ranks, under one torchrun."""

import numpy as np
import pytest

import otel_ml
from otel_ml.store.fingerprints import compare
from tests.ranks.launching import told, torchrun
from tests.ranks.replicated import DELAY, DRIFT_AT, SLOW_STEPS
from tests.recorded import Recorded
from tests.smdebug_oracle import run_in_smdebug

BOTH = ["worker_0", "worker_1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicated")
    torchrun(folder, "tests.ranks.replicated")
    return folder


def seconds(run, worker):
    """Each phase's median."""
    return {name: np.median(spent) / 1e9 for name, spent in run.step_table("train", worker).phases.items()}


@pytest.mark.parametrize("name", ["healthy", "raw", "all"])
def test_recording_adds_no_collective_and_changes_no_result_or_generator(folder, name):
    for rank in (0, 1):
        assert told(folder, name, rank) == told(folder, "unrecorded", rank)
        assert told(folder, name, rank)["collectives"] > 24


def test_ranks_share_a_run_and_each_steps_trace(folder):
    recorded = Recorded(folder / "healthy")
    assert (recorded.run.attempts(), recorded.run.workers(), recorded.run.finished) == ([1], BOTH, True)
    roots = [span for span in recorded.spans if span["name"] == "train step"]
    traces = {(span["ml.step"], span["traceId"]) for span in roots}
    assert (len(roots), len(traces), len({trace for _, trace in traces})) == (48, 24, 24)
    assert len({span["spanId"] for span in recorded.spans}) == len(recorded.spans)  # Though seeded alike.
    assert len({span["resource"]["service.instance.id"] for span in roots}) == 2
    assert {span["traceId"] for span in recorded.spans if span["name"] == "wait"} == {t for _, t in traces}


def test_one_rank_exports_the_replicas_and_each_what_is_its_own(folder):
    recorded = Recorded(folder / "healthy")
    run = recorded.run
    for collection in ("weights", "biases", "gradients"):
        assert {point["ml.rank"] for point in recorded.points(f"ml.tensor.{collection}")} == {0}
    assert run.tensor("gradient/Normed_fc1.weight").workers(10) == ["worker_0"]
    assert run.tensor("Normed_fc1.weight").steps() == [0, 2, 10]
    assert run.tensor("mine").workers(10) == ["worker_1"]
    assert [len(run.scalars("extra", worker=worker)[0]) for worker in BOTH] == [0, 24]
    losses, norms = ([run.scalars(name, worker=each)[1] for each in BOTH] for name in ("loss", "grad_norm"))
    assert (losses[0] != losses[1]).all() and len(norms[0]) == 3 and (norms[0] == norms[1]).all()


def test_raw_replicas_are_saved_once_unless_all_workers_are_included(folder):
    once, by_all = otel_ml.open_run(folder / "raw"), otel_ml.open_run(folder / "all")
    names = once.tensor_names(regex="fc1.weight")
    assert len(names) == 3 and all(once.tensor(name).workers(20) == ["worker_0"] for name in names)
    assert once.steps() == [0, 10, 20]
    weight = once.tensor("Normed_fc1.weight").value(20)
    assert all(np.array_equal(by_all.tensor("Normed_fc1.weight").value(20, worker=w), weight) for w in BOTH)


def test_smdebug_reads_what_one_rank_saved_for_all(folder):
    code = """
        from smdebug.trials import create_trial
        trial = create_trial(".")
        names = trial.tensor_names(collection="weights")
        print(trial.steps(), len(names), trial.tensor("Normed_fc1.weight").value(20).shape)
    """
    assert run_in_smdebug(code, cwd=folder / "raw").splitlines()[-1] == "[0, 10, 20] 3 (8, 4)"


@pytest.mark.parametrize("name", ["healthy", "raw", "compiled"])
def test_equal_replicas_have_equal_fingerprints(folder, name):
    found = list(compare(otel_ml.open_run(folder / name)))
    assert [each.step for each in found][:4] == [0, 2, 5, 10]
    assert {(each.workers, each.odd, each.differing, each.declared) for each in found} == {
        (tuple(BOTH), (), (), True)
    }


def test_one_bit_of_difference_names_its_parameter(folder):
    found = {each.step: each for each in compare(otel_ml.open_run(folder / "drifting"))}
    assert min(found) < DRIFT_AT < max(found)
    for step, each in found.items():
        assert (each.odd, each.differing) == (
            (("worker_1",), ("Net_fc2.weight",)) if step > DRIFT_AT else ((), ())
        )


@pytest.mark.parametrize(("name", "declared"), [("bypassed", True), ("unsynchronised", False)])
def test_what_nothing_keeps_equal_is_exported_by_each_rank(folder, name, declared):
    run = otel_ml.open_run(folder / name)
    assert run.tensor("gradient/Net_fc1.weight").workers(0) == run.tensor("Net_fc1.weight").workers(2) == BOTH
    assert [(len(each.differing), each.declared) for each in compare(run)] == [(0, declared), (4, declared)]


def test_ranks_with_uneven_inputs_are_not_taken_to_differ(folder):
    run = otel_ml.open_run(folder / "uneven")
    assert [len(run.step_table(worker=worker).steps) for worker in BOTH] == [12, 15]
    assert not any(each.differing for each in compare(run))


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("slow_backward", "backward"),
        ("slow_outside", "other"),
        ("slow_before_a_barrier", "other"),
        ("slow_by_hand", "augment"),
        ("compiled", "other"),
    ],
)
def test_a_slow_ranks_time_is_its_own_and_the_others_is_waiting(folder, name, phase):
    run = otel_ml.open_run(folder / name)
    prompt, slow = (seconds(run, worker) for worker in BOTH)
    assert max(prompt, key=prompt.get) == "wait" and prompt["wait"] > 0.7 * DELAY
    assert max(slow, key=slow.get) == phase and slow[phase] >= DELAY
    assert sum(prompt.values()) - prompt["wait"] < 0.5 * DELAY
    table = run.step_table(worker="worker_0")
    assert len(table.steps) == SLOW_STEPS and table.phases["wait"][-1] < 15 * DELAY * 1e9
    assert (sum(spent.clip(0) for spent in table.phases.values()) == table.durations).all()


def test_each_kind_of_collective_is_waiting(folder):
    table = otel_ml.open_run(folder / "collectives").step_table(worker="worker_0")
    assert (table.phases["wait"] > table.durations / 2).tolist() == [True] * 7


def test_another_threads_wait_is_no_steps(folder):
    assert list(seconds(otel_ml.open_run(folder / "saving_on_a_thread"), "worker_0")) == ["other"]


def test_collectives_still_compile(folder):
    assert told(folder, "compiled", 0) == {"graphs": 1, "total": 3.0}
