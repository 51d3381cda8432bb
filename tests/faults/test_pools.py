"""`with multiprocessing.Pool()` ends its workers by SIGTERM, which is a failure only amid a task."""

import signal

import pytest

import otel_ml
from tests.recorded import python

POOL = """
    import multiprocessing, sys, time
    import otel_ml

    def train(began, seconds):
        for _ in otel_ml.steps(range(3)):
            pass
        began.set()
        time.sleep(seconds)

    if __name__ == "__main__":
        context, is_busy = multiprocessing.get_context("spawn"), sys.argv[1] == "busy"
        with context.Manager() as manager, context.Pool(1) as pool:
            result = pool.apply_async(train, [began := manager.Event(), 60 * is_busy])
            began.wait() if is_busy else result.get()
"""


@pytest.mark.parametrize("state", ["idle", "busy"])
def test_only_a_worker_that_is_amid_a_task_has_failed(tmp_path, state):
    said = python(POOL, tmp_path, state, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run").stderr
    run = otel_ml.open_run(tmp_path / "run")
    assert run.step_table("train").steps[:3].tolist() == [0, 1, 2]
    assert ("SIGTERM" in said) == bool(list(run.notes("failure"))) == (state == "busy")


def test_a_parent_that_records_nothing_says_where_its_children_did(tmp_path):
    script = """
        import multiprocessing, otel_ml

        def train(count):
            return len(list(otel_ml.steps(range(count))))

        otel_ml.init("run")
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(train, [2, 3])
    """
    said = python(script, tmp_path).stderr
    assert said.count("otel-ml: ") == 1 and f"otel-ml show {tmp_path / 'run'}" in said
    assert otel_ml.open_run(tmp_path / "run").finished


def test_a_worker_that_is_terminated_just_as_it_leaves_finishes_its_run(tmp_path):
    script = """
        import os, signal, time
        import otel_ml
        from otel_ml.adapters import session

        def just_before():
            session.postponed = postponed
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

        otel_ml.init("run")
        list(otel_ml.steps(range(3)))
        postponed, session.postponed = session.postponed, just_before
    """
    assert python(script, tmp_path, check=False).returncode == -signal.SIGTERM
    assert otel_ml.open_run(tmp_path / "run").finished
