"""The heartbeat, the process, its GPUs, and the cap on series."""

import gc
import re
import signal
import sys
import time

import numpy as np
import psutil
import pytest
from opentelemetry.sdk.metrics.view import View

import otel_ml
from otel_ml.recording import active
from otel_ml.telemetry import system
from otel_ml.telemetry.pauses import Pauses
from tests.telemetry import fake_nvml


def number(point):
    return float(point.get("asDouble", point.get("asInt")))


def test_the_process_is_measured_by_the_conventions(record):
    callbacks = list(gc.callbacks)
    with record() as recorded:
        for _ in otel_ml.steps(range(3)):
            gc.collect()
    assert gc.callbacks == callbacks
    cpu = {point["cpu.mode"]: number(point) for point in recorded.points("process.cpu.time")}
    assert 0 < cpu["user"] <= psutil.Process().cpu_times().user and set(cpu) == {"user", "system"}
    assert all(0 <= number(point) <= 1 for point in recorded.points("process.cpu.utilization"))
    resident = number(recorded.points("process.memory.usage")[-1])
    assert resident == pytest.approx(psutil.Process().memory_info().rss, rel=0.3)
    pauses = recorded.points("ml.gc.duration")[-1]
    assert int(pauses["count"]) >= 3 and 0 < pauses["sum"] < recorded.durations().sum() + 1
    assert len(recorded.points("cpython.gc.collections")) == len(gc.get_stats())


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
def test_an_interrupt_during_a_collection_is_not_lost():
    gc.collect()  # A finalizer in Python would swallow it too.
    pauses, before = Pauses(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    others, gc.callbacks[:] = gc.callbacks[:-1], gc.callbacks[-1:]  # Hypothesis has one in Python.
    try:
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                for _ in range(200):
                    gc.collect()
    finally:
        signal.signal(signal.SIGALRM, before)
        pauses.close()
        gc.callbacks[:] = others
    assert len(pauses.take())


@pytest.mark.parametrize(
    ("visible", "in_use", "expected"),
    [(None, None, "ab"), ("1", None, "b"), ("GPU-aa", None, "a"), ("", None, ""), (None, "bbbb", "b")],
)
def test_the_gpus_are_those_in_use_or_else_those_visible(record, monkeypatch, visible, in_use, expected):
    monkeypatch.setitem(sys.modules, "pynvml", fake_nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with record() as recorded, otel_ml.step():
        if in_use:
            active.run.recorder.accelerators.append(
                lambda: [system.Accelerator("cuda:0", in_use, {"peak": 7})]
            )
    shares = {point["hw.id"][-1]: number(point) for point in recorded.points("hw.gpu.utilization")}
    assert shares == {name: {"a": 0.8, "b": 0.81}[name] for name in expected}
    assert list(map(number, recorded.points("hw.power"))) == [250] * ("a" in expected)
    assert list(map(number, recorded.points("hw.gpu.memory.usage"))) == [2**30] * len(expected)
    assert list(map(number, recorded.points("ml.accelerator.memory"))) == [7] * bool(in_use)


def test_real_nvml_has_all_that_the_fake_one_has_and_is_silent_with_no_driver(record, warnings_said):
    import pynvml

    assert all(hasattr(pynvml, name) for name in dir(fake_nvml) if re.match("nvml[A-Z]", name))
    with record(), otel_ml.step():
        pass
    assert not warnings_said()


def test_the_heartbeat_names_the_phase_of_a_first_step_that_hangs(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.endpoint)
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "50")

    def ages(phase):
        return [number(point) for point in receiver.points("ml.step.age") if point["ml.phase"] == phase]

    with otel_ml.init(quiet=True), otel_ml.step(), otel_ml.phase("outer"):
        for phase in ("forward", "backward"):
            with otel_ml.phase(phase):
                deadline = time.monotonic() + 30
                while len(ages(phase)) < 3 and time.monotonic() < deadline:
                    time.sleep(0.01)
    assert 0 < ages("forward")[0] < ages("forward")[2] < ages("backward")[0]
    assert ages("forward")[-1] == ages("backward")[-1] == 0


@pytest.mark.parametrize("merged", [False, True])
def test_series_are_capped_and_the_overflow_is_counted(record, warnings_said, merged):
    views = [View(instrument_name=name, attribute_keys=set()) for name in ("ml.reduction", "ml.tensor.many")]
    with record(max_series=100, views=views if merged else None) as recorded:
        for step in otel_ml.steps(range(3)):
            for index in range(50):
                otel_ml.save_tensor(f"t{index}", np.ones(2), "many")
            otel_ml.save_scalar("loss" if step < 2 else "accuracy", 1)
    dropped = {point["ml.signal"]: number(point) for point in recorded.points("ml.telemetry.dropped")}
    assert dropped == ({} if merged else {"series": 50 * 6 - 90})
    assert ["OTEL_ML_MAX_SERIES" in each for each in warnings_said()] == ([] if merged else [True])
    assert recorded.points("ml.scalar") and recorded.points("ml.step.duration")
    assert len(recorded.run.summary_names(collection="many")) == 50  # The folder's own files have them all.
