"""Step markers and OTEL_ML_PROFILE_STEPS, for `fit` and for tape loops."""

import gc
import time

import pytest
import tensorflow as tf

from otel_ml.adapters.tensorflow.profiler import Profiler
from tests.adapters.keras.models import data, fit, net
from tests.adapters.tensorflow.test_loops import batches, stepper
from tests.profiles import step_markers


def tape_loop(step):
    for x, y in batches(24):
        step(x, y)


def compiled_loop():
    step = stepper(net())

    @tf.function
    def epoch(dataset):
        for x, y in dataset:
            step(x, y)

    epoch(batches())
    epoch(batches())


SIX_STEPS = {
    "fit": lambda: fit(net(), epochs=2),
    "steps_per_execution": lambda: fit(net(steps_per_execution=2), epochs=2),
    "eager": lambda: tape_loop(stepper(net())),
    "graph": lambda: tape_loop(tf.function(stepper(net()))),
    "compiled loop": compiled_loop,
}
every_loop = pytest.mark.parametrize("train", SIX_STEPS.values(), ids=SIX_STEPS)


@pytest.fixture(autouse=True)
def no_earlier_optimizers():
    gc.collect()


@every_loop
def test_each_step_has_one_marker(record, tmp_path, train):
    with record(), tf.profiler.experimental.Profile(str(tmp_path / "own")):
        train()
    assert step_markers(*tmp_path.glob("own/**/*.xplane.pb")) == [("train", n) for n in range(6)]


@every_loop
def test_the_steps_asked_for_are_profiled(record, train, warnings_said):
    with record(profile_steps="1-3") as recorded:
        train()
    (file,) = recorded.folder.glob("profiles/**/*.xplane.pb")
    assert step_markers(file) == [("train", n) for n in (1, 2, 3)]
    files = {span["ml.step"]: span["ml.profile.file"] for span in recorded.spans if "ml.profile.file" in span}
    assert files == dict.fromkeys((1, 2, 3), str(file))
    assert (recorded.counts, warnings_said()) == ({"train": 6}, [])


def test_validation_among_the_profiled_steps_is_marked_too(record):
    with record(profile_steps="2-3") as recorded:
        fit(net(), epochs=2, validation_data=data(4))
    (file,) = recorded.folder.glob("profiles/**/*.xplane.pb")
    assert step_markers(file) == [("train", 2), ("eval", 0), ("train", 3)]


def test_no_step_is_charged_for_starting_or_stopping_the_profiler(record, monkeypatch):
    for name in ("start", "stop"):
        original = getattr(Profiler, name)
        monkeypatch.setattr(Profiler, name, lambda *args, original=original: time.sleep(1) or original(*args))
    with record(profile_steps="3-3") as recorded:
        fit(net(), 24)
    assert recorded.durations()[3:].max() < 1
