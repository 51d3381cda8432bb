import errno
import os
import shutil
import subprocess
import sys

import pytest

from otel_ml.store import errors
from otel_ml.store.run import open_run
from tests.smdebug_oracle import DATA
from tests.store.samples import block, new_writer, snapshot, write_run, write_step


def join(path, launch="launch", **settings):
    writer = new_writer(path, launch, **settings)
    writer.append_steps(block([0]))
    return writer


def place(writer, root):
    return os.path.relpath(writer.location, root)


@pytest.mark.parametrize("launch", ["launch", "another"])
def test_a_new_launch_or_a_reused_id_overwrites_nothing(tmp_path, launch):
    write_run(tmp_path, steps=3)
    before = snapshot(tmp_path)
    assert place(write_run(tmp_path, steps=1, launch=launch), tmp_path) == "attempts/2"
    assert snapshot(tmp_path).items() > before.items()
    run = open_run(tmp_path)
    assert (run.attempt, run.attempts(), run.steps(), run.path) == (2, [1, 2], [0], f"{tmp_path}/attempts/2")
    assert open_run(tmp_path, 1).steps() == [0, 1, 2]
    with pytest.raises(errors.RunNotFound, match="no attempt 3, only 1, 2"):
        open_run(tmp_path, 3)


def test_attempts_are_ordered_as_numbers(tmp_path):
    assert [place(join(tmp_path), tmp_path) for _ in range(11)][-1] == "attempts/11"
    assert open_run(tmp_path).attempts() == list(range(1, 12))


@pytest.mark.parametrize("name", ["torch_modes", "torch_unfinished"])
def test_a_run_of_smdebugs_is_a_used_folder(tmp_path, name):
    root = shutil.copytree(DATA / "runs" / name, tmp_path / "run")
    assert place(join(root), root) == "attempts/2"
    assert {name for name in snapshot(root) if not name.startswith("attempts")} == set(
        snapshot(DATA / "runs" / name)
    )


def test_unrelated_files_do_not_make_a_used_folder(tmp_path):
    for name in ("model.pt", "events/notes.txt", "index/faiss.bin", "collections/a.json", "attempts/7/log"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    assert place(join(tmp_path), tmp_path) == "."
    assert open_run(tmp_path).attempts() == [1]


def test_ranks_find_their_launch_when_another_starts_between_them(tmp_path):
    order = [("a", 0), ("b", 1), ("a", 1), ("b", 0)]
    writers = [join(tmp_path, launch, worker=f"worker_{rank}", num_workers=2) for launch, rank in order]
    assert [place(writer, tmp_path) for writer in writers] == [".", "attempts/2"] * 2


def test_a_reused_id_with_more_ranks_is_a_new_attempt(tmp_path):
    join(tmp_path).close()
    writers = [join(tmp_path, worker=f"worker_{rank}", num_workers=2) for rank in (1, 0)]
    assert {place(writer, tmp_path) for writer in writers} == {"attempts/2"}


def test_racing_processes_share_an_attempt_only_with_their_launch(tmp_path):
    code = """
import os, sys
from tests.store.samples import new_writer, write_step

gate, opener = os.pipe()
children = []
for number in range(12):
    if not (pid := os.fork()):
        os.close(opener)
        os.read(gate, 1)
        for folder in range(10):
            n, launch = divmod(number, 3)
            writer = new_writer(f"{sys.argv[1]}/{folder}", str(launch), worker=f"worker_{n}", num_workers=4)
            write_step(writer, launch)
            writer.close()
        os._exit(0)
    children.append(pid)
os.close(opener)
assert not any(os.waitpid(pid, 0)[1] for pid in children)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    for folder in range(10):
        runs = [open_run(tmp_path / str(folder), number) for number in (1, 2, 3)]
        assert runs[0].attempts() == [1, 2, 3]
        assert sorted(run.steps() for run in runs) == [[0], [1], [2]]
        assert all(run.finished and len(run.workers()) == 4 for run in runs)


def test_the_run_ends_when_every_rank_has_finished_whatever_children_do(tmp_path):
    first, child, second = (join(tmp_path, worker=f"worker_{n}", num_workers=2) for n in ("0", "0-12", "1"))
    run = open_run(tmp_path)
    for writer in (first, first, child):
        writer.close()
        assert not run.finished
    second.close()
    assert run.finished
    assert run.workers() == ["worker_0", "worker_1", "worker_0-12"]


def test_an_unfinished_close_leaves_no_end_marker(tmp_path):
    write_run(tmp_path, finished=False)
    assert not open_run(tmp_path).finished


def test_a_child_that_writes_first_leaves_a_run_for_its_parent(tmp_path):
    join(tmp_path, worker="worker_0-12").close()
    assert not open_run(tmp_path).finished
    assert place(write_run(tmp_path), tmp_path) == "."
    assert os.listdir(tmp_path / "collections/000000000") == ["worker_0_collections.json"]
    assert list(open_run(tmp_path).collections()) == ["weights"]


def test_a_child_with_a_recycled_process_id_adds_to_the_attempt(tmp_path):
    join(tmp_path)
    for step in (0, 1):
        write_step(new_writer(tmp_path, worker="worker_0-12"), step)
    run = open_run(tmp_path)
    assert run.attempts() == [1]
    assert run.step_table("train", "worker_0-12").steps.tolist() == run.steps() == [0, 1]


def test_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "not supported")

    monkeypatch.setattr(os, "link", refuse)
    assert [place(join(tmp_path), tmp_path) for _ in range(2)] == [".", "attempts/2"]
    assert not list(tmp_path.rglob("*.tmp"))
