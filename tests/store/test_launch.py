"""Ranks find their launch, and no other, without talking."""

import os

import pytest

import otel_ml
from otel_ml.store.launch import Hints, Origin
from tests.recorded import Recorded, python

STEPS = "list(otel_ml.steps(range(2)))"
TORCHRUN = {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_ERROR_FILE": "/tmp/none_a/attempt_0/{rank}/error.json"}


def trace_ids(folder):
    return {span["traceId"] for span in Recorded(folder).spans}


@pytest.fixture
def identify(monkeypatch):
    def identify(rank, run_id, variables):
        with monkeypatch.context() as patch:
            for key, value in {"RANK": "{rank}", "WORLD_SIZE": "2", **variables}.items():
                patch.setenv(key, value.format(rank=rank))
            return Origin(run_id).identity()

    return identify


@pytest.mark.parametrize("run_id", [None, "reused"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"MASTER_PORT": "1"}, {"MASTER_PORT": "2"}),
        ({"SLURM_JOB_ID": "1"}, {"SLURM_JOB_ID": "2"}),
        (TORCHRUN, {key: value.replace("none_a", "none_b") for key, value in TORCHRUN.items()}),
        (TORCHRUN, {**TORCHRUN, "TORCHELASTIC_RESTART_COUNT": "1"}),
    ],
)
def test_ranks_share_a_launch_and_launches_differ(identify, run_id, first, second):
    launches = [{identify(rank, run_id, each).launch for rank in (0, 1)} for each in (first, second)]
    assert list(map(len, launches)) == [1, 1] and launches[0] != launches[1]


def test_lone_processes_of_one_launcher_are_separate_runs(monkeypatch):
    monkeypatch.setenv("_OTEL_ML_LAUNCH", "sweep")
    assert Origin(None).identity().launch != Origin(None).identity().launch


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, (3, 4)),
        ({"WORLD_SIZE": "4"}, (3, 4)),
        ({"RANK": "1", "WORLD_SIZE": "2"}, (3, 4)),
        ({"RANK": "5"}, (5, 6)),
    ],
)
def test_the_framework_says_what_the_variables_do_not(monkeypatch, variables, place):
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    identity = Origin(None, lambda: Hints((3, 4))).identity()
    assert (identity.rank, identity.world_size) == place


def test_attempts_that_reuse_a_run_id_share_no_trace(tmp_path):
    for rank in "0101":
        script = f"import otel_ml; otel_ml.init('run'); {STEPS}"
        python(script, tmp_path, RANK=rank, WORLD_SIZE=2, OTEL_ML_RUN_ID="reused")
    first, second = trace_ids(tmp_path / "run"), trace_ids(tmp_path / "run/attempts/2")
    assert (len(first), len(second), len(first | second)) == (2, 2, 4)


@pytest.mark.parametrize("method", ["spawn", "fork"] if hasattr(os, "fork") else ["spawn"])
def test_children_that_set_their_own_ranks_make_one_finished_run(tmp_path, method):
    script = f"""
        import multiprocessing, os, otel_ml
        def work(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            {STEPS}
        if __name__ == "__main__":
            for rank in (1, 0):
                multiprocessing.get_context({method!r}).Process(target=work, args=(rank,)).start()
    """
    result = python(script, tmp_path, OTEL_ML_ENABLED="true")
    (folder,) = (tmp_path / "otel-ml-runs").iterdir()
    run = otel_ml.open_run(folder)
    assert (run.attempts(), run.workers(), run.finished) == ([1], ["worker_0", "worker_1"], True)
    assert (result.stderr.count("otel-ml:"), len(trace_ids(folder))) == (1, 2)


def test_each_spawn_of_torch_is_a_run_with_the_ranks_of_its_process_group(tmp_path):
    pytest.importorskip("torch")
    script = f"""
        import os, otel_ml, torch.distributed as dist, torch.multiprocessing as mp
        def work(rank, store):
            dist.init_process_group("gloo", f"file://{{os.path.abspath(store)}}", rank=rank, world_size=2)
            {STEPS}
            dist.destroy_process_group()
        if __name__ == "__main__":
            mp.spawn(work, ("first",), nprocs=2)
            mp.start_processes(work, ("second",), nprocs=2, start_method=mp.get_all_start_methods()[0])
    """
    variables = {"OTEL_ML_ENABLED": "true", "_OTEL_ML_LAUNCH": "sweep", "GLOO_SOCKET_IFNAME": "lo"}
    result = python(script, tmp_path, **variables)
    runs = [otel_ml.open_run(folder) for folder in (tmp_path / "otel-ml-runs").iterdir()]
    found = [(run.attempts(), run.workers(), run.finished) for run in runs]
    assert found == [([1], ["worker_0", "worker_1"], True)] * 2 and result.stderr.count("otel-ml:") == 2
