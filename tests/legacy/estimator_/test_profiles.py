"""TensorFlow's profiler has one marker for each step."""

import pytest
import tensorflow as tf

import otel_ml
from tests.legacy.estimator_.models import batches, estimator
from tests.profiles import step_markers


def numbered(mode, *numbers):
    return [(mode, number) for number in numbers]


@pytest.mark.parametrize("instrument", [True, False])
def test_each_step_has_one_marker(record, tmp_path, instrument):
    model = estimator(tmp_path / "model")
    with record(instrument=instrument) as recorded, tf.profiler.experimental.Profile(str(tmp_path / "logs")):
        hooks = [otel_ml.callback("estimator")]
        model.train(batches(5), hooks, steps=3)
        model.evaluate(batches(2), hooks=hooks)
        model.evaluate(batches(2), hooks=hooks)
        list(model.predict(batches(3), hooks=hooks))
    (profile,) = (tmp_path / "logs").rglob("*.xplane.pb")
    assert recorded.counts == {"train": 3, "eval": 4, "predict": 3}
    assert step_markers(profile) == [
        *numbered("train", 1, 2, 3),
        *numbered("eval", 0, 1, 2, 3),
        *numbered("predict", 0, 1, 2),
    ]


def test_the_markers_of_training_are_estimators_own(record, tmp_path):
    """It counts from 1 in each call, and also marks the run that finds the input at its end."""

    def markers(name):
        model = estimator(tmp_path / name).train(batches(1))
        with tf.profiler.experimental.Profile(str(tmp_path / name)):
            model.train(batches(2))
        return step_markers(next((tmp_path / name).rglob("*.xplane.pb")))

    with record() as recorded:
        on = markers("on")
    assert on == markers("off") == numbered("train", 1, 2, 3)
    assert recorded.counts == {"train": 3}


def test_the_steps_that_are_asked_for_are_profiled(record, tmp_path):
    with record(profile_steps="2-4") as recorded:
        estimator(tmp_path).train(batches(7))
    (profile,) = recorded.folder.rglob("*.xplane.pb")
    assert step_markers(profile) == numbered("train", 3, 4, 5)
    named = [
        span["ml.step"] for span in recorded.spans if any(profile.name in str(each) for each in span.values())
    ]
    assert sorted(named) == [2, 3, 4]
