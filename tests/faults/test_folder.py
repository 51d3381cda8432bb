"""A disk that is full, slow, read-only or wiped, and a folder that reaches its size."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import otel_ml
from otel_ml.settings import SettingError, resolve
from tests.faults.programs import STEPS, Program, eventually, result_when_off, shown, training
from tests.recorded import Recorded

FLUSH = "otel_ml.get_collections()"
RAW = "'run', collections='weights', save_interval=10"


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_a_disk_that_is_full_for_a_while(start, capsys):
    loading = f"""
    if step in (200, 400):
        import resource
        {FLUSH}
        resource.setrlimit(resource.RLIMIT_FSIZE, (50 if step == 200 else -1, -1))
    """
    program = start(training(RAW, loading=loading)).finish()
    assert program.result == result_when_off()
    (warning,) = program.warnings
    assert "cannot write to the run folder" in warning
    assert program.recorded.numbers("loss") == [*range(200), *range(400, STEPS)]
    assert program.recorded.run.finished and not list(Path(program.folder).rglob("*.tmp"))
    dropped = program.notes("dropped")[-1].data
    assert dropped["raw"] == 20 and dropped["files"] >= 200
    for text in (program.summary, shown(program.folder, capsys)):
        assert "the raw tensors of 20 steps not written" in text


@pytest.mark.parametrize("step", [0, 300])
def test_a_folder_that_is_read_only(start, step):
    before = """
    import pathlib
    os.mkdir("run")
    def lock():
        for path in [pathlib.Path("run"), *pathlib.Path("run").rglob("*")]:
            path.chmod(0o555)
        if os.geteuid() == 0:  # Root may write anywhere, so it is refused by hand.
            sys.addaudithook(refuse)
    def refuse(event, arguments):
        writes = event == "os.mkdir" or (event == "open" and arguments[2] & os.O_WRONLY)
        if writes and str(arguments[0]).startswith(os.path.abspath("run")):
            raise PermissionError(13, "Permission denied", arguments[0])
    """
    program = start(training(before=before, loading=f"if step == {step}: {FLUSH}; lock()")).finish()
    assert program.result == result_when_off()
    (warning,) = program.warnings
    assert "Permission denied" in warning and "not written to the run folder" in program.summary
    assert ("saved in" in program.summary) == bool(step)


def test_four_writers_whose_folder_is_deleted(tmp_path):
    code = training("'../run', run_id='shared'", loading=f"if step == 300: {FLUSH}; pause('half')")
    ranks = []
    try:
        for rank in range(4):
            (home := tmp_path / str(rank)).mkdir()
            ranks.append(Program(home, code, RANK=rank, WORLD_SIZE=4))
        assert all(rank.until("half") for rank in ranks)
        assert len(otel_ml.open_run(tmp_path / "run").workers()) == 4
        eventually(
            lambda: shutil.rmtree(tmp_path / "run", ignore_errors=True) or not (tmp_path / "run").exists()
        )
        for rank in ranks:
            rank.go_on()
        for rank in ranks:
            assert rank.finish().result == result_when_off()
            assert len(rank.warnings) == 1 and "cannot write" in rank.warnings[0]
    finally:
        for rank in ranks:
            rank.__exit__()
    assert not (tmp_path / "run").exists()
    assert "not written" in ranks[0].summary and "saved in" not in ranks[0].summary


def test_installed_but_off_there_is_no_patch_thread_or_file(start, tmp_path):
    end = """
    import _signal
    say("state", threading.active_count(), type(_signal.signal).__name__, _signal.getsignal(15))
    """
    program = start(training(end=end), OFF=1).finish()
    assert program.said("state") == "1 builtin_function_or_method 0"
    assert not program.stderr and [path.name for path in tmp_path.iterdir()] == ["script.py"]


SLOW_DISK = """
from otel_ml.recording import folder
from otel_ml.store import disk
folder.QUEUE_BYTES, folder.PATIENCE, write = 30_000, {patience}, disk._write
disk._write = lambda *arguments: ({wait}, write(*arguments))
"""


def test_raw_tensors_wait_for_a_slow_disk_and_say_so(start):
    before = SLOW_DISK.format(patience=60, wait="time.sleep(0.002)")
    program = start(training(RAW.replace("10", "4"), before=before)).finish()
    assert program.result == result_when_off()
    assert any("now waits so that no raw tensor is lost" in warning for warning in program.warnings)
    assert program.recorded.run.tensor("weights").steps() == list(range(0, STEPS, 4))


def test_a_disk_that_hangs_holds_up_neither_the_steps_nor_the_exit(start):
    program = start(training(before=SLOW_DISK.format(patience=0.2, wait="time.sleep(1000)"))).finish()
    assert program.result == result_when_off()
    assert "does not answer" in program.warnings[-1] and "not written" in program.summary


SERVICE = """
import os, otel_ml, otel_ml.recording.pipeline
otel_ml.init("{folder}", max_folder_size="400kB", trace_interval=1)
for worker in range({workers}):
    if {workers} == 1 or not os.fork():
        for request in range(1000 // {workers}):
            with otel_ml.component("serve"), otel_ml.component("model"):
                pass
            if request % 5 == 0:
                otel_ml.get_collections()
        raise SystemExit
    os.wait()
"""


@pytest.mark.parametrize("workers", [1, 5])
def test_a_service_stays_within_the_size_and_keeps_its_counts(start, capsys, workers):
    program = start(SERVICE.format(folder="run", workers=workers)).finish()
    assert 150_000 < size_of(program.folder) <= 400_000
    assert "max_folder_size (400 kB a rank); its oldest spans and metrics are deleted" in program.stderr
    assert re.search(r"Dropped the oldest [\d.]+ [kM]B deleted", shown(program.folder, capsys))
    assert shown(program.folder, capsys, "--json")["components"]["model"]["count"] == 1000


def test_spans_go_before_steps_and_then_the_oldest_steps_go(record, warnings_said):
    def train(steps):
        for step in range(steps):
            with otel_ml.step():
                otel_ml.save_scalar("score", 1.0)
            if step % 50 == 0:
                otel_ml.get_collections()
        otel_ml.get_collections()

    with record(max_folder_size=300_000, trace_interval=5, save_interval=10**6) as recorded:
        train(3000)
        assert recorded.numbers("score") == list(range(3000)) and 0 not in recorded.traced()
        train(12_000)
    kept = Recorded(recorded.folder).numbers("score")
    assert 0 < kept[0] < 13_000 and kept == list(range(kept[0], 15_000))
    assert size_of(recorded.folder) <= 300_000 and len(warnings_said()) == 2


@pytest.mark.parametrize("raw", [True, False])
def test_raw_tensors_are_kept_past_the_size_and_reductions_are_not(record, warnings_said, raw):
    with record(max_folder_size="200kB", save_interval=1, collections="weights" if raw else None) as recorded:
        for _ in otel_ml.steps(range(200)):
            otel_ml.save_tensor("w", np.ones(1000), "weights")
    said = " ".join(warnings_said())
    assert (len(recorded.run.tensor("w").steps()) == 200) == raw == (size_of(recorded.folder) > 200_000)
    assert ("so all are kept" if raw else "so no more are added") in said


def test_sizes_are_read_with_their_units():
    sizes = [
        resolve({"max_folder_size": each}).max_folder_size for each in (10**6, "1.5 GB", "2MiB", "1e6", "3g")
    ]
    assert sizes == [10**6, 1_500_000_000, 2 << 20, 10**6, 3 * 10**9]
    for bad in ("lots", 0, "-1GB", "nan", True, "5 PB"):
        with pytest.raises(SettingError, match=r"max_folder_size.*500MB"):
            resolve({"max_folder_size": bad})
