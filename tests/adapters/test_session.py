"""Starting, ending and forking."""

import sys

import pytest

import otel_ml
from otel_ml import _faults
from otel_ml.recording.pipeline import Pipeline
from otel_ml.recording.report import Outcome, Tally
from tests.recorded import Recorded, python

HEAVY = "{'numpy', 'torch', 'opentelemetry', 'tensorflow'}"


@pytest.mark.parametrize("value", ["", "false", " 0 "])
def test_off_it_is_not_even_imported(tmp_path, value):
    python("import sys; assert 'otel_ml' not in sys.modules", tmp_path, OTEL_ML_ENABLED=value)


@pytest.mark.parametrize("value", ["", "True"])
def test_until_something_is_recorded_it_imports_starts_prints_and_leaves_nothing(tmp_path, value):
    script = f"""
        import sys, threading
        from otel_ml import step, phase, init, Collection
        assert not {HEAVY} & set(sys.modules) and threading.active_count() == 1
    """
    assert python(script, tmp_path, OTEL_ML_ENABLED=value).stderr == ""
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_recording_imports_no_framework_and_claims_no_global_provider(tmp_path):
    script = """
        import os, sys, otel_ml
        os.mkdir("elsewhere"), os.chdir("elsewhere")
        with otel_ml.step():
            otel_ml.save_tensor("list", [1, 2])
        from opentelemetry import metrics, trace
        assert "Proxy" in str(trace.get_tracer_provider()) and "Proxy" in str(metrics.get_meter_provider())
        assert "torch" not in sys.modules
        sys.exit(7)
    """
    assert python(script, tmp_path, check=False, OTEL_ML_ENABLED="true", OTEL_ML_RUN_ID="id").returncode == 7
    assert Recorded(tmp_path / "otel-ml-runs" / "id").run.finished


@pytest.mark.parametrize("key", ["OTEL_ML_SAVE_INTERVAL", "OTEL_ML_ENABLED"])
def test_a_bad_variable_warns_once_and_the_script_still_runs(tmp_path, key):
    script = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(1)'])"
    result = python(script, tmp_path, **{"OTEL_ML_ENABLED": "true", key: "often"})
    (warning,) = result.stderr.splitlines()
    assert result.stdout == "1\n" and key in warning and "often" in warning


def test_a_bad_setting_raises_and_leaves_the_run_going(record):
    with record() as recorded:
        with pytest.raises(ValueError, match="save_interval"):
            otel_ml.init(save_interval=0)
        list(otel_ml.steps(range(2)))
    assert recorded.counts == {"train": 2}


def test_other_settings_start_another_run_and_a_used_folder_another_attempt(tmp_path, capsys):
    for count in (1, 2):
        session = otel_ml.init(tmp_path, hyperparameters={"count": count})
        list(otel_ml.steps(range(count)))
    otel_ml.shutdown()
    assert session.out_dir == str(tmp_path / "attempts" / "2") and session.out_dir in capsys.readouterr().err
    runs = [otel_ml.open_run(tmp_path, attempt) for attempt in (1, None)]
    assert [(len(run.step_table().steps), run.hyperparameters) for run in runs] == [
        (n, {"count": n}) for n in (1, 2)
    ]
    assert runs[1].run_id == session.run_id


def test_a_live_run_is_readable_with_no_further_step(tmp_path):
    script = """
        import os, time, otel_ml
        list(otel_ml.steps(range(50)))
        while not os.path.exists("run/otel") or len(otel_ml.open_run("run").step_table().steps) < 50:
            time.sleep(0.1)
        assert not otel_ml.open_run("run").finished
    """
    python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_records_only_its_own_work(tmp_path):
    script = """
        import multiprocessing, otel_ml
        def work(count):
            list(otel_ml.steps(range(count), mode="predict"))
        for _ in otel_ml.steps(range(2)):
            child = multiprocessing.get_context("fork").Process(target=work, args=(3,))
            child.start(), child.join()
    """
    result = python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run", PYTHONWARNINGS="ignore")
    recorded = Recorded(tmp_path / "run")
    counts = [
        [len(recorded.run.step_table(m, w).steps) for m in ("train", "predict")]
        for w in recorded.run.workers()
    ]
    assert counts == [[2, 0], [0, 3], [0, 3]]
    assert len({span["spanId"] for span in recorded.spans}) == len(recorded.spans) == 2 * (2 + 6)
    assert len({span["resource"]["service.instance.id"] for span in recorded.spans}) == 3
    assert result.stderr.count("otel-ml:") == 1


def test_an_error_of_ours_costs_one_warning_and_never_reaches_the_program(record, monkeypatch, warnings_said):
    monkeypatch.setattr(_faults, "strict", False)
    monkeypatch.setattr(Pipeline, "process", lambda *arguments: 1 / 0)
    with record():
        assert list(otel_ml.steps(range(5))) == list(range(5))
    (warning,) = warnings_said()
    assert "ZeroDivisionError" in warning


def test_a_failure_to_start_is_not_tried_again_on_every_step(record, monkeypatch, warnings_said):
    tries = []
    monkeypatch.setattr(_faults, "strict", False)
    monkeypatch.setattr(Pipeline, "__init__", lambda *arguments: tries.append(1) or 1 / 0)
    with record():
        assert list(otel_ml.steps(range(5))) == list(range(5))
    assert (len(tries), len(warnings_said())) == (1, 1)


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, warnings_said, capsys):
    with otel_ml.init(tmp_path / "file" / "run"):
        (tmp_path / "file").touch()
        list(otel_ml.steps(range(5)))
    (warning,) = warnings_said()
    report = capsys.readouterr().err
    assert "cannot write" in warning and "not written" in report and "saved" not in report


def test_a_block_that_only_joined_the_run_does_not_end_it(record):
    with record() as recorded:
        with otel_ml.init():
            list(otel_ml.steps(range(2)))
        list(otel_ml.steps(range(3)))
    assert (recorded.counts, recorded.run.finished) == ({"train": 5}, True)


@pytest.mark.parametrize("enabled", ["", "true"])
def test_each_of_two_blocks_in_a_row_leaves_a_finished_run(tmp_path, enabled):
    script = """
        import otel_ml
        for count in (1, 2):
            with otel_ml.init():
                list(otel_ml.steps(range(count)))
            run = otel_ml.open_run("run")
            print(run.attempt, run.finished, len(run.step_table().steps))
    """
    result = python(script, tmp_path, OTEL_ML_ENABLED=enabled, OTEL_ML_OUT_DIR="run")
    assert result.stdout == "1 True 1\n2 True 2\n"


@pytest.mark.parametrize("given", [{"upload_timeout": -1}, {"disabled_adapters": [3]}])
def test_the_documented_settings_are_arguments(given):
    with pytest.raises(otel_ml.SettingError, match=f"{next(iter(given))} must be"):
        otel_ml.init(**given)


@pytest.mark.parametrize("wrap", [dict, otel_ml.CollectionManager])
def test_collections_may_come_by_name_in_a_dict_or_a_manager(record, wrap):
    with record(collections=wrap({"mine": otel_ml.Collection("mine", include_regex="^a$")})) as recorded:
        for _ in otel_ml.steps(range(1)):
            otel_ml.save_tensor("a", [1.0, 2.0])
    assert recorded.run.tensor("a").value(0).tolist() == [1, 2]
    with pytest.raises(otel_ml.SettingError, match="own names"):
        otel_ml.init(collections=wrap({"other": otel_ml.Collection("mine")}))


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("otel_ml.init(); train(); raise KeyError", True),
        ("with otel_ml.init(): train(); raise KeyError", True),
        ("otel_ml.init(); train(); sys.ps1 = '>>> '; raise KeyError", False),
        ("with otel_ml.init(): train(); sys.exit()", False),
        ("multiprocessing.Process(target=fail).start()", True),
    ],
)
def test_the_verdict_names_the_exception_that_ends_the_program(tmp_path, code, told):
    script = f"""
        import multiprocessing, sys, otel_ml
        def train():
            list(otel_ml.steps(range(3)))
        def fail():
            otel_ml.init(); train(); raise KeyError
        if __name__ == "__main__":
            {code}
    """
    said = python(script, tmp_path, check=False).stderr
    assert ("ended on KeyError; the last step was train step 2." in said) is told
    assert ("no failed step" in said) is not told


@pytest.mark.parametrize("left_in", [None, "/" + "t" * 75])
@pytest.mark.parametrize("length", [10, 58, 59, 69, 72, 80, 120])
def test_the_summary_never_breaks_a_path_nor_passes_80_columns_for_less(length, left_in):
    folder = "/a-b c".ljust(length, "x")
    lines = Tally().lines(Outcome(folder=folder, left_in=left_in))
    assert all(len(line) <= 80 or line == folder for line in lines)
    assert all(any(line.endswith(path) for line in lines) for path in (folder, left_in or folder))
    assert "otel-ml show" in lines[-1] and any("saved" in line for line in lines) is (left_in is None)
