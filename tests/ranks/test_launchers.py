"""Restarts and trainers, each started in its own way."""

import numpy as np
import pytest

import otel_ml
from otel_ml.store.fingerprints import compare
from tests.ranks import restarting
from tests.ranks.launching import launch, torchrun
from tests.recorded import Recorded

BOTH = ["worker_0", "worker_1"]


def numbers(run):
    return [run.step_table(worker=worker).steps.tolist() for worker in BOTH]


def assert_second_rank_is_slow(run, by):
    prompt, slow = (run.step_table(worker=worker).phases for worker in BOTH)
    own = [(phases["forward"] + phases["other"]).min() / 1e9 for phases in (prompt, slow)]
    assert own[0] < by <= own[1] and np.median(prompt["wait"]) > by / 3 * 1e9


def assert_replicated(run):
    weights = run.summary_names(mode="train", collection="weights")
    last = run.tensor(weights[0]).steps("train")[-1]
    assert {worker for name in weights for worker in run.tensor(name).workers(last, "train")} == {"worker_0"}
    assert {(each.odd, each.declared) for each in compare(run)} == {((), True)}


def test_an_elastic_restart_is_the_next_attempt_of_the_same_run(tmp_path):
    torchrun(tmp_path, restarting.__name__, restarts=1, OTEL_ML_ENABLED="true")
    (folder,) = (tmp_path / "otel-ml-runs").iterdir()
    first, second = otel_ml.open_run(folder, 1), otel_ml.open_run(folder)
    assert (second.attempts(), second.run_id, first.finished, second.finished) == (
        [1, 2],
        first.run_id,
        False,
        True,
    )
    assert numbers(second) == [list(range(restarting.SAVED_AT, restarting.STEPS))] * 2
    assert numbers(first)[1][:149] == list(range(149))
    assert np.array_equal(first.scalars("loss")[1][100:149], second.scalars("loss")[1][:49])
    assert second.steps() == second.steps("train") == [100, 102, 110]
    traces = [
        {span["traceId"] for span in Recorded(each.path).spans if span.get("ml.step") == 100}
        for each in (first, second)
    ]
    assert len(traces[1]) == 1 and not traces[0] & traces[1]
    assert_replicated(second)


def test_lightnings_own_ranks_make_one_run(tmp_path):
    with_lightning = pytest.importorskip("tests.ranks.with_lightning")
    result = launch(tmp_path, with_lightning.__file__, OTEL_ML_ENABLED="true", MASTER_PORT="29500")
    (folder,) = (tmp_path / "otel-ml-runs").iterdir()
    run = otel_ml.open_run(folder)
    assert (run.attempts(), run.workers(), result.stderr.count("otel-ml:")) == ([1], BOTH, 1)
    assert numbers(run) == [list(range(12))] * 2
    assert_replicated(run)
    assert_second_rank_is_slow(run, with_lightning.DELAY)


def test_the_trainer_resumes_on_spawned_ranks(tmp_path):
    pytest.importorskip("transformers")
    from tests.ranks import with_transformers

    launch(tmp_path, with_transformers.__file__, MASTER_PORT="29500")
    first, second = otel_ml.open_run(tmp_path / "run", 1), otel_ml.open_run(tmp_path / "run")
    assert (second.attempts(), second.run_id, first.finished, second.finished) == (
        [1, 2],
        first.run_id,
        True,
        True,
    )
    assert (numbers(first), numbers(second)) == ([list(range(6))] * 2, [list(range(4, 10))] * 2)
    assert_replicated(second)
    assert_second_rank_is_slow(second, with_transformers.DELAY)
