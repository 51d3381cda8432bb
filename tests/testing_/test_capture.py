import json
import math
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from opentelemetry.sdk.metrics.view import DropAggregation, View

import otel_ml
from otel_ml import _faults
from otel_ml.recording.pipeline import Pipeline
from otel_ml.testing import capture
from tests.recorded import python

WHO = {"ml.rank": 0, "ml.run.id": "test"}
TRAIN = {"ml.mode": "train", **WHO}


def program(captured, steps=30):
    @otel_ml.component
    def tokenize():
        captured.advance(0.002)

    for number in otel_ml.steps(range(steps)):
        with otel_ml.phase("forward"):
            tokenize()
            captured.advance(0.01 * (number % 4))
        otel_ml.save_scalar("loss", math.nan if number == 20 else 1 / (number + 1))
        otel_ml.save_tensor("state", {"a": np.arange(5.0) - number, "b": np.ones(3)}, collection="state")
        if number % 10 == 9:
            with otel_ml.step("eval"):
                otel_ml.save_scalar("accuracy", 0.5)


def everything(captured):
    parts = captured.spans(), captured.points(), captured.steps(), captured.scalars(), captured.findings()
    return json.dumps([*parts, captured.tensors()])


def test_whole_spans_are_plain_data():
    with capture() as captured:
        captured.advance(1)
        with otel_ml.step():
            with otel_ml.phase("data"):
                captured.advance(0.25)
            with otel_ml.phase("forward"), otel_ml.phase("attention"):
                captured.advance(0.5)
            otel_ml.save_scalar("loss", 2.0)
        with pytest.raises(KeyError), otel_ml.component("Lookup"):
            raise KeyError

    def span(name, trace, own, parent, start, end, attributes):
        ids = {"trace_id": trace, "span_id": own, "parent_id": parent}
        return {"name": name, **ids, "start": start, "end": end, "attributes": attributes}

    lookup = {"ml.component.name": "Lookup", "ml.pipeline.name": "Lookup", "ml.mode": "predict", **WHO}
    assert captured.spans() == [
        span("train step", 1, 1, None, 1.0, 1.75, {"ml.loss": 2.0, "ml.step": 0, **TRAIN}),
        span("data", 1, 2, 1, 1.0, 1.25, {"ml.phase": "data"}),
        span("forward", 1, 3, 1, 1.25, 1.75, {"ml.phase": "forward"}),
        span("attention", 1, 4, 3, 1.25, 1.75, {"ml.phase": "attention"}),
        span("Lookup", 2, 5, None, 1.75, 1.75, {"error.type": "KeyError", **lookup}) | {"error": "KeyError"},
    ]
    phases = {"attention": 0.5, "data": 0.25, "forward": 0.0, "other": 0.0}
    assert captured.steps() == [{"step": 0, "start": 1.0, "duration": 0.75, "phases": phases}]


def test_whole_points_are_plain_data():
    with capture() as captured:
        for seconds in (0.01, 0.01, 3):
            with otel_ml.step():
                captured.advance(seconds)
        otel_ml.save_scalar("loss", 0.5)
        otel_ml.save_tensor("x", [0, 2, 2], collection="own")
    figures = {"count": 3, "sum": 3.02, "min": 0.01, "max": 3.0, "buckets": {0.01: 2, 3.0: 1}}
    assert captured.points("ml.step.duration") == [
        {"name": "ml.step.duration", "attributes": TRAIN, **figures}
    ]
    assert captured.points("ml.loss") == [
        {"name": "ml.loss", "attributes": TRAIN, "value": 0.5, "time": 3.02}
    ]
    assert captured.points("ml.tensor.own") == [
        {
            "name": "ml.tensor.own",
            "attributes": {"ml.tensor.name": "x", **TRAIN},
            "time": 3.02,
            "count": 3,
            "sum": 4.0,
            "min": 0.0,
            "max": 2.0,
            "scale": 3,
            "zero_count": 1,
            "positive": {7: 2},
            "negative": {},
        }
    ]
    assert captured.scalars() == {"loss": {2: 0.5}}
    assert captured.tensors() == {"x": {2: otel_ml.summarize([0, 2, 2])}}


def test_any_process_gives_the_same_bytes_whatever_its_variables(tmp_path):
    script = f"""
        import os, sys
        import otel_ml
        from {__name__} import everything, program
        for _ in range(2):
            with otel_ml.testing.capture() as captured:
                program(captured)
            print(everything(captured))
        assert os.listdir() == ["script.py"]
    """
    noisy = {
        "OTEL_ML_ENABLED": "true",
        "OTEL_ML_OUT_DIR": "out",
        "OTEL_ML_RUN_ID": "theirs",
        "OTEL_ML_SAVE_INTERVAL": 3,
        "OTEL_TRACES_EXPORTER": "console",
        "OTEL_TRACES_SAMPLER": "always_off",
        "OTEL_ATTRIBUTE_COUNT_LIMIT": 1,
        "RANK": 1,
        "WORLD_SIZE": 2,
    }
    with capture() as captured:
        program(captured)
    assert [finding["rule"] for finding in captured.findings()] == ["non_finite"]
    for seed, variables in enumerate([{"OTEL_SDK_DISABLED": "true", "OTEL_ML_CONFIG": "missing"}, noisy]):
        result = python(script, tmp_path, PYTHONHASHSEED=seed, **variables)
        assert result.stdout.splitlines() == [everything(captured)] * 2


def test_it_needs_no_pytest_and_prints_nothing(tmp_path):
    script = """
        import sys, otel_ml
        with otel_ml.testing.capture() as captured, otel_ml.step():
            pass
        assert len(captured.spans()) == 1 and "pytest" not in sys.modules
    """
    result = python(script, tmp_path)
    assert (result.stdout, result.stderr) == ("", "")


def test_the_budget_thins_nothing():
    with capture() as captured:
        for _ in otel_ml.steps(range(1500)):
            otel_ml.save_scalar("loss", 1.0)
            otel_ml.save_tensor("x", [1.0])
            with otel_ml.component("call"):
                pass
    assert [len(captured.spans(name)) for name in ("train step", "call")] == [1500, 1500]
    assert len(captured.points("ml.loss")) == 1500
    assert list(captured.tensors()["x"]) == [0, 2, 10, *range(100, 1500, 100)]
    assert {span["end"] for span in captured.spans()} == {0}


def test_reading_inside_the_block_changes_nothing():
    def run(reading):
        with capture() as captured:
            for number in range(5):
                with otel_ml.step(), otel_ml.component("call"):
                    otel_ml.save_scalar("loss", number)
                    captured.advance(0.1)
                if reading:
                    assert len(captured.steps()) == len(captured.spans("call")) == number + 1
                    assert captured.points("ml.step.duration")[0]["count"] == number + 1
        return everything(captured)

    assert run(reading=True) == run(reading=False)


def test_the_settings_of_init_apply():
    views = [View(instrument_name="ml.reduction", aggregation=DropAggregation())]
    settings = {"save_interval": 7, "trace_interval": 10, "hyperparameters": {"depth": 2}}
    with capture(run_id="mine", views=views, **settings) as captured:
        program(captured, steps=15)
    assert [span["attributes"]["ml.step"] for span in captured.spans("train step")] == [0, 10]
    assert list(captured.tensors()["state/a"]) == [0, 7, 14]
    assert {point["attributes"]["ml.run.id"] for point in captured.points()} == {"mine"}
    assert not captured.points("ml.reduction")
    assert captured.hyperparameters() == {"depth": 2}


@pytest.mark.parametrize("setting", [{"out_dir": "x"}, {"tracer_provider": object()}, {"colections": "all"}])
def test_a_setting_that_cannot_apply_is_named(setting):
    with pytest.raises(otel_ml.SettingError, match=next(iter(setting))), capture(**setting):
        pass


@pytest.mark.parametrize("reader", ["steps", "scalars", "tensors"])
def test_an_unknown_mode_is_refused_even_if_nothing_was_recorded(reader):
    with capture() as captured, pytest.raises(ValueError, match="val"):
        getattr(captured, reader)("val")


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf])
def test_the_clock_only_goes_forward(seconds):
    with capture() as captured, pytest.raises(ValueError, match="0 or more"):
        captured.advance(seconds)


def test_a_program_that_calls_init_is_captured(tmp_path):
    with capture() as captured:
        for _ in range(2):
            with otel_ml.init(tmp_path / "run") as session, otel_ml.step():
                assert (session.run_id, session.out_dir) == ("test", None)
            otel_ml.shutdown()
    assert len(captured.steps()) == 2
    assert not list(tmp_path.iterdir())


class Large(otel_ml.Rule):
    def on_scalar(self, name, value, step, mode):
        if 1 / value < 0.1:
            self.report(step, name, "It is large.", value=value)


def test_a_rule_can_be_tested():
    with capture(custom_rules=Large) as captured:
        for value in otel_ml.steps([1, 50]):
            otel_ml.save_scalar("size", value)
        (finding,) = captured.findings()
    assert (finding["rule"], finding["step"], finding["numbers"]) == ("large", 1, {"value": 50})
    assert captured.spans("train step")[1]["events"][0]["name"] == "finding"


def test_the_error_of_a_rule_is_raised():
    with pytest.raises(ZeroDivisionError), capture(custom_rules=Large), otel_ml.step():
        otel_ml.save_scalar("size", 0)


def test_our_error_is_raised_even_if_the_block_swallows_it(monkeypatch):
    monkeypatch.setattr(_faults, "strict", False)
    monkeypatch.setattr(Pipeline, "process", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError), capture() as captured:
        with otel_ml.step():
            pass
        with pytest.raises(ZeroDivisionError):
            captured.steps()
    assert not _faults.strict


def test_all_is_restored_after_an_exception(monkeypatch):
    def state():
        clocks = {vars(m).get("now") for name, m in sys.modules.items() if name.startswith("otel_ml.")}
        handler = signal.getsignal(signal.SIGTERM)
        return dict(os.environ), sys.meta_path[:], threading.enumerate(), clocks, handler, otel_ml.stats()

    monkeypatch.setenv("OTEL_SERVICE_NAME", "theirs")
    before, began = state(), time.perf_counter()
    with pytest.raises(KeyError), capture() as captured:
        assert time.perf_counter() > began
        assert threading.enumerate() == before[2]
        with otel_ml.step(), otel_ml.component("call"):
            raise KeyError
    assert state() == before
    assert captured.steps()[0]["failed"]


def test_a_run_that_is_under_way_sees_nothing_and_goes_on(record):
    with record() as recorded:
        with otel_ml.step():
            with capture() as outer, otel_ml.step(), otel_ml.phase("outer"):
                with capture() as inner, otel_ml.step():
                    inner.advance(1000)
                outer.advance(500)
            otel_ml.save_scalar("loss", 1)
        with otel_ml.step():
            pass
    assert [step["phases"] for step in inner.steps()] == [{"other": 1000}]
    assert [step["phases"] for step in outer.steps()] == [{"other": 0, "outer": 500}]
    assert (recorded.counts, recorded.values("loss"), list(recorded.phases())) == (
        {"train": 2},
        [1],
        ["other"],
    )
    assert 0 < recorded.durations().min() <= recorded.durations().max() < 500


def test_the_applications_global_provider_gets_nothing(tmp_path):
    script = """
        import otel_ml
        from opentelemetry import trace
        from tests.application import Application
        application = Application()
        trace.set_tracer_provider(application.tracers)
        with otel_ml.testing.capture() as captured, application.tracer.start_as_current_span("request"):
            with otel_ml.component("model"):
                pass
        assert [(span["span_id"], span["parent_id"]) for span in captured.spans()] == [(2, 1)]
        assert [span.name for span in application.named("")] == ["request"]
    """
    python(script, tmp_path)
