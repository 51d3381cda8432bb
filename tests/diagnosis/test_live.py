"""The rules inside a running program."""

import math
import pickle
import time

import pytest

import otel_ml
from otel_ml.diagnosis.checking import check
from tests.diagnosis.made_up import changed, falling, noise
from tests.recorded import python

NAN_AT_137 = changed(falling(), slice(137, None), math.nan)


def train(losses):
    for loss in otel_ml.steps(losses):
        otel_ml.save_scalar("loss", float(loss))


def events(recorded):
    return [(span["name"], span["ml.step"]) for span in recorded.spans for _ in span.get("events", ())]


def test_a_finding_is_logged_once_marked_counted_and_the_same_afterwards(record, warnings_said):
    with record(trace_interval=1000) as recorded:
        train(NAN_AT_137)
    (said,) = warnings_said()
    assert said.startswith("otel-ml: non_finite: The loss became NaN at step 137.")
    assert events(recorded) == [("train step", 137)]
    counted = recorded.points("ml.findings")[-1]
    assert (counted["ml.rule"], int(counted["asInt"])) == ("non_finite", 1)
    (note,) = recorded.run.notes("finding")
    assert [note.data] == check(recorded.run).as_json()["findings"]


def test_a_late_finding_joins_the_trace_of_its_step(record):
    with record() as recorded:
        train(2.3 + noise(150, 0.03))
    assert events(recorded) == [("finding", 0)]
    assert len({span["traceId"] for span in recorded.spans if span.get("ml.step") == 0}) == 1
    assert recorded.points("ml.findings")[-1]["ml.rule"] == "loss_not_decreasing"


def test_a_healthy_run_is_silent(record, warnings_said):
    with record() as recorded:
        train(falling(3000))
    assert not warnings_said() and not events(recorded) and "ml.findings" not in recorded.metric_names


def test_the_summary_leads_with_the_finding_and_its_advice(tmp_path, capsys, warnings_said):
    with otel_ml.init(tmp_path / "run"):
        train(2.3 + noise(150, 0.03))
    lines = capsys.readouterr().err.splitlines()
    said = " ".join(" ".join(lines).split())
    assert said.startswith("otel-ml: loss_not_decreasing: The loss has not fallen in 150 steps")
    assert "Make the learning rate" in said and "otel-ml check" in said and not warnings_said()
    assert max(len(line) for line in lines if str(tmp_path) not in line) <= 80


def test_check_starts_from_the_runs_own_thresholds(record, warnings_said):
    with record(rules={"loss_not_decreasing": {"steps": 1000}}) as recorded:
        train(2.3 + noise(150, 0.03))
    assert not warnings_said() and not check(recorded.run).findings


def test_stopping_is_raised_once_between_steps(record):
    with record(stop_on="non_finite") as recorded:
        with pytest.raises(otel_ml.RunStopped) as stopped:
            train(NAN_AT_137)
        train([1.0])  # Such as what a `finally` does.
    assert stopped.value.finding.step == 137 and recorded.counts == {"train": 139}
    assert pickle.loads(pickle.dumps(stopped.value)).finding == stopped.value.finding


def test_stopping_ends_an_unchanged_program_that_catches_errors(tmp_path):
    script = """
        import otel_ml
        for step in range(100):
            try:
                with otel_ml.step():
                    otel_ml.save_scalar("loss", float("nan") if step == 5 else 1.0)
            except Exception:
                pass
        print("done")
    """
    result = python(script, tmp_path, check=False, OTEL_ML_ENABLED=1, OTEL_ML_STOP_ON="all")
    assert result.returncode == 1 and not result.stdout
    assert "otel-ml: stopped on non_finite at train step 5: loss" in result.stderr


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"stop_on": "nonfinite"}, "did you mean non_finite"),
        ({"stop_on": "straggler"}, "compares ranks"),
        ({"stop_on": "overfit", "rules": "overfit=off"}, "turns it off"),
        ({"custom_rules": [int]}, "a subclass of otel_ml.Rule"),
    ],
)
def test_init_refuses_what_cannot_work(settings, said, tmp_path):
    with pytest.raises(otel_ml.SettingError, match=said):
        otel_ml.init(tmp_path, **settings)


@pytest.mark.parametrize(("slow", "expected"), [(range(5, 60, 10), ["lookup"]), ([0], [])])
def test_the_stage_with_a_tail_is_named_and_a_cold_start_is_none(slow, expected, record):
    lookup = otel_ml.component("lookup")(lambda call: time.sleep(0.15 * (call in slow)))
    retrieve = otel_ml.component("retrieve")(lambda call: (lookup(call), time.sleep(0.003)))
    serve = otel_ml.component("serve")(retrieve)
    with record() as recorded:
        for call in range(60):
            serve(call)
    assert [list(each.subjects) for each in check(recorded.run).findings] == [expected] * len(expected)
    assert [note.data["subject"] for note in recorded.run.notes("finding")] == expected
