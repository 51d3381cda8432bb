"""Ranks find their launch, and no other, without talking."""

import json
import os

import pytest

import otel_ml
from otel_ml.store.launch import Hints, Origin
from tests.recorded import Recorded, python

STEPS = "list(otel_ml.steps(range(2)))"
TORCHRUN = {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_ERROR_FILE": "/tmp/none_a/attempt_0/{rank}/error.json"}
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "{rank}", "SLURM_STEP_NUM_TASKS": "2"}
SBATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "{rank}", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "first"}
HOROVOD = {"HOROVOD_RANK": "{rank}", "HOROVOD_SIZE": "2", "HOROVOD_GLOO_RENDEZVOUS_PORT": "1"}


def cluster(kind, index, port=1):
    jobs = {"chief": [f"a:{port}"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}
    return json.dumps({"cluster": jobs, "task": {"type": kind, "index": index}})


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


@pytest.fixture
def on_its_own_host(monkeypatch):
    """With no parent in common, and no `RANK`."""

    def identify(rank, variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getppid", lambda: 10**8 + rank)
            for key, value in variables.items():
                patch.setenv(key, value.replace("{rank}", str(rank)))
            return Origin(None).identity()

    return identify


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (SRUN, {"SLURM_STEP_ID": "1"}),
        ({**SBATCH, **SRUN}, {"SLURM_JOB_ID": "8"}),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "{rank}", "SLURM_NTASKS": "2"}, {"SLURM_JOB_ID": "8"}),
        (MPIRUN, {"PMIX_NAMESPACE": "second"}),
        ({**SBATCH, **MPIRUN, "SLURM_STEP_ID": "{rank}"}, {"PMIX_NAMESPACE": "second"}),
        ({"PMI_RANK": "{rank}", "PMI_SIZE": "2", "PBS_JOBID": "1.a"}, {"PBS_JOBID": "2.a"}),
        (HOROVOD, {"HOROVOD_GLOO_RENDEZVOUS_PORT": "2"}),
    ],
)
def test_a_scheduler_gives_the_ranks_and_each_launch_a_run(on_its_own_host, first, second):
    one, other = ([on_its_own_host(rank, each) for rank in (0, 1)] for each in (first, {**first, **second}))
    assert [(each.rank, each.world_size) for each in one + other] == [(0, 2), (1, 2)] * 2
    for field in ("run_id", "launch"):
        a, b, c, d = (getattr(each, field) for each in one + other)
        assert a == b != c == d


def test_a_requeued_job_is_the_same_run(on_its_own_host):
    first, again = on_its_own_host(0, SRUN), on_its_own_host(0, {**SRUN, "SLURM_RESTART_COUNT": "1"})
    assert first.run_id == again.run_id and first.launch != again.launch


def test_hosts_agree_though_their_torchruns_have_counted_other_restarts(on_its_own_host):
    variables = {"RANK": "{rank}", "WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "mine"}
    ranks = [on_its_own_host(rank, {**variables, "TORCHELASTIC_RESTART_COUNT": "{rank}"}) for rank in (0, 1)]
    assert ranks[0].launch == ranks[1].launch


def test_a_tensorflow_cluster_has_its_chief_first(on_its_own_host):
    tasks = [("chief", 0), ("worker", 0), ("worker", 1)]
    ranks = [on_its_own_host(rank, {"TF_CONFIG": cluster(*task)}) for rank, task in enumerate(tasks)]
    assert [(each.rank, each.world_size) for each in ranks] == [(0, 3), (1, 3), (2, 3)]
    assert {each.launch for each in ranks} == {ranks[0].launch}
    assert on_its_own_host(0, {"TF_CONFIG": cluster("chief", 0, port=2)}).run_id != ranks[0].run_id


@pytest.mark.parametrize(
    "variables",
    [
        SBATCH,
        {**SRUN, "SLURM_STEP_ID": "4294967290"},
        {**SRUN, "SLURM_PTY_PORT": "1"},
        {**SRUN, "SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "8"},
        {**SRUN, "JPY_PARENT_PID": "1"},
        {**MPIRUN, "JPY_PARENT_PID": "1"},
        {**MPIRUN, "OMPI_COMM_WORLD_RANK": "2"},
        {**MPIRUN, "OMPI_COMM_WORLD_SIZE": "many"},
        {"WORLD_SIZE": "4"},
        *(
            {"TF_CONFIG": text}
            for text in (cluster("ps", 0), cluster("worker", 2), "{}", "[", '{"cluster": 1}')
        ),
    ],
)
def test_a_lone_process_waits_for_nobody_whatever_it_has_inherited(on_its_own_host, variables):
    identity = on_its_own_host(0, variables)
    assert (identity.rank, identity.world_size) == (0, 1)


def test_ranks_that_each_run_the_launcher_make_one_run(tmp_path):
    (tmp_path / "train.py").write_text(f"import otel_ml; {STEPS}")
    for rank in (0, 1):
        variables = {key: value.format(rank=rank) for key, value in SRUN.items()}
        python("from otel_ml.cli import main; main(['run', 'train.py'])", tmp_path, **variables)
    (folder,) = (tmp_path / "otel-ml-runs").iterdir()
    run = otel_ml.open_run(folder)
    assert (run.attempts(), run.workers(), run.finished) == ([1], ["worker_0", "worker_1"], True)


def test_a_child_that_a_rank_spawns_joins_it_and_takes_no_ranks_place(tmp_path):
    script = f"""
        import multiprocessing, otel_ml
        def work():
            {STEPS}
        if __name__ == "__main__":
            work()
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start(), child.join()
    """
    for rank in (0, 1):
        python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run", RANK=rank, WORLD_SIZE=2)
    run = otel_ml.open_run(tmp_path / "run")
    assert [worker[:9] for worker in run.workers()] == ["worker_0", "worker_1", "worker_0-", "worker_1-"]
    assert (run.attempts(), run.finished) == ([1], True)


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


def test_a_lone_rank_that_torchrun_restarts_keeps_its_run(identify, monkeypatch):
    lone = {**TORCHRUN, "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_MAX_RESTARTS": "1"}
    first, again, other = (
        identify(0, None, {**lone, "TORCHELASTIC_ERROR_FILE": f"/tmp/{folder}/0/error.json"})
        for folder in ("none_a/attempt_0", "none_a/attempt_1", "none_b/attempt_0")
    )
    assert first.run_id == again.run_id != other.run_id and first.launch != again.launch
    monkeypatch.setattr(os, "getppid", os.getpid)
    assert identify(0, None, lone).run_id != first.run_id  # A program that it starts.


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
