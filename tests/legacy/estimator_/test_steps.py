"""Which steps an Estimator has, and what they say."""

import math
import re
import time

import pytest
import tensorflow as tf

import otel_ml
from otel_ml.adapters.estimator import private
from tests.legacy.estimator_.models import (
    BATCH,
    KERNEL,
    KERNEL_GRADIENT,
    Witness,
    adam,
    batches,
    config,
    descend,
    estimator,
    model_fn,
    v1,
)
from tests.recorded import ROOT, Recorded, python


@pytest.mark.parametrize(
    ("instrument", "by_hook"), [(True, False), (False, True), (True, True)], ids=["auto", "hook", "both"]
)
def test_each_mode_has_a_step_for_each_batch(record, tmp_path, instrument, by_hook):
    model, witness, data = estimator(tmp_path, train=adam), Witness(), batches(3, short_by=1)
    with record(instrument=instrument) as recorded:
        hooks = [otel_ml.callback("estimator")] if by_hook else []
        given = [*hooks, witness]
        model.train(data, hooks=given)
        metrics = model.evaluate(data, hooks=hooks)
        assert len(list(model.predict(data, hooks=hooks))) == 11
    assert given == [*hooks, witness]
    assert recorded.counts == {"train": 3, "eval": 3, "predict": 3}
    for mode in recorded.counts:
        assert recorded.values("batch_size", mode) == [BATCH, BATCH, BATCH - 1]
        assert recorded.summary(KERNEL, mode=mode).count == 30
    assert recorded.values("loss") == witness.losses
    assert sum(recorded.values("loss", "eval")) / 3 == pytest.approx(metrics["loss"])
    assert recorded.values("learning_rate") == pytest.approx([0.01] * 3)
    assert recorded.summary(KERNEL_GRADIENT).l2 > 0
    expected = {"optimizer": "Adam", "lr": 0.01, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
    assert recorded.run.hyperparameters == expected
    if instrument:
        assert recorded.numbers("accuracy", "eval") == [2]
        assert recorded.values("accuracy", "eval") == [metrics["accuracy"]]


def test_a_hook_does_nothing_once_its_run_is_over(record, tmp_path):
    with record(instrument=False) as recorded:
        hook = otel_ml.callback("estimator")
    estimator(tmp_path).train(batches(2), hooks=[hook])
    assert not recorded.folder.exists()


def test_a_resumed_training_keeps_the_global_steps_numbers(record, tmp_path):
    estimator(tmp_path).train(batches(9), steps=7)
    with record() as recorded:
        estimator(tmp_path).train(batches(9), max_steps=10)
        estimator(tmp_path).train(batches(9), max_steps=10)
    assert recorded.numbers("loss") == [7, 8, 9]
    assert recorded.run.tensor(KERNEL).steps("train") == [7, 9]


def test_evaluation_amid_training_is_no_part_of_a_train_step(record, tmp_path):
    def slow_to_build():
        time.sleep(1)
        return batches(2)()

    model = estimator(tmp_path, {"save_checkpoints_steps": 3})
    with record() as recorded:
        hooks = [otel_ml.callback("estimator")]
        tf.estimator.train_and_evaluate(
            model,
            tf.estimator.TrainSpec(batches(9), max_steps=5, hooks=hooks),
            tf.estimator.EvalSpec(slow_to_build, throttle_secs=0, hooks=hooks),
        )
    assert recorded.counts == {"train": 5, "eval": 4}
    assert (recorded.phases()["checkpoint"] > 0).tolist() == [False, False, True, False, False]
    assert recorded.phases()["other"][2] < 1
    assert set(recorded.phases()) == {"checkpoint", "other"}


@pytest.mark.parametrize("instrument", [True, False])
def test_an_abandoned_prediction_leaves_nothing_open(record, tmp_path, instrument):
    model = estimator(tmp_path).train(batches(1))
    with record(instrument=instrument) as recorded:
        predictions = model.predict(batches(5), hooks=[otel_ml.callback("estimator")])
        for _ in range(BATCH + 1):
            next(predictions)
        with otel_ml.step("predict"):
            otel_ml.save_scalar("by hand", 1.0)
    predictions.close()
    assert recorded.counts == {"predict": 3}
    assert recorded.numbers("by hand", "predict") == [2]


@pytest.mark.parametrize("instrument", [True, False])
def test_the_step_that_diverges_has_its_loss_and_its_error(record, tmp_path, instrument):
    def poisoned():
        return (
            batches(5)()
            .enumerate()
            .map(lambda n, b: ({"x": b[0]["x"] * tf.where(tf.equal(n, 2), math.inf, 1.0)}, b[1]))
        )

    with record(instrument=instrument) as recorded:
        with pytest.raises(tf.estimator.NanLossDuringTrainingError):
            linear = estimator(tmp_path, activation=None)  # On some CPUs, a ReLU turns NaN into 0.
            linear.train(poisoned, hooks=[otel_ml.callback("estimator")])
        with otel_ml.step():
            pass
    assert recorded.counts == {"train": 4}
    assert [math.isnan(each) for each in recorded.values("loss")] == [False, False, True]
    errors = [span["ml.step"] for span in recorded.spans if "error.type" in span and "ml.step" in span]
    assert errors == ([2] if instrument else [])


@pytest.mark.parametrize("instrument", [True, False])
def test_an_error_in_the_graph_ends_its_step(record, tmp_path, instrument):
    def bad_label():
        return batches(5)().enumerate().map(lambda n, b: (b[0], b[1] + 9 * tf.cast(tf.equal(n, 1), tf.int64)))

    with record(instrument=instrument) as recorded:
        with pytest.raises(tf.errors.InvalidArgumentError):
            estimator(tmp_path).train(bad_label, hooks=[otel_ml.callback("estimator")])
        with otel_ml.step():
            pass
    assert recorded.counts == {"train": 3}
    errors = {span["ml.step"]: span["error.type"] for span in recorded.spans if span.get("error.type")}
    assert errors == {1: "InvalidArgumentError"}


def test_what_a_users_hook_saves_belongs_to_its_step(record, tmp_path):
    with record() as recorded:
        witness = Witness(lambda number: number < 3 and otel_ml.save_scalar("number", number))
        estimator(tmp_path).train(batches(3), hooks=[witness])
    assert recorded.numbers("number") == recorded.values("number") == [0, 1, 2]


def test_an_estimator_that_wraps_another_counts_once(record, tmp_path):
    model = tf.estimator.add_metrics(estimator(tmp_path), lambda labels: {"mean": v1.metrics.mean(labels)})
    with record() as recorded:
        model.train(batches(2))
    assert recorded.counts == {"train": 2}
    assert recorded.summary(KERNEL_GRADIENT).l2 > 0


def test_an_export_and_a_session_of_the_programs_own_are_no_steps(record, tmp_path):
    def receiver():
        x = {"x": v1.placeholder(tf.float32, [None, 5])}
        return tf.estimator.export.ServingInputReceiver(x, x)

    model = estimator(tmp_path / "model").train(batches(1))
    with record() as recorded:
        model.export_saved_model(str(tmp_path / "export"), receiver)
        with tf.Graph().as_default():
            one = tf.constant(1)
            with v1.train.MonitoredSession() as session:
                assert not session.should_stop()
                assert session.run(one) == 1
    assert not recorded.folder.exists()


def test_the_graph_is_as_it_was(record, tmp_path):
    def graph_of(name):
        estimator(tmp_path / name, {"checkpoint_save_graph_def": True}, dropout=True).train(batches(2))
        text = (tmp_path / name / "graph.pbtxt").read_text()
        return re.findall(r'^  (?:name|op|input): .*|key: "seed2?"\s+value {\s+i: \d+', text, re.MULTILINE)

    off = graph_of("off")
    assert len(off) > 100
    with record(collections="all"):
        assert graph_of("on") == off


def test_mirrored_replicas_make_one_step(record, tmp_path):
    def share_of(loss):
        return descend(loss / 2)

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    settings = config(
        tmp_path,
        train_distribute=strategy,
        eval_distribute=strategy,
        session_config=v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True),
    )
    model, witness = tf.estimator.Estimator(model_fn, config=settings, params={"train": share_of}), Witness()
    with record(collections=["gradients"]) as recorded:
        model.train(batches(6), steps=3, hooks=[witness])
        metrics = model.evaluate(batches(4), steps=2)
    assert recorded.counts == {"train": 3, "eval": 2}
    assert recorded.values("loss") == witness.losses
    assert sum(recorded.values("loss", "eval")) / 2 == pytest.approx(metrics["loss"])
    gradient = recorded.run.tensor(KERNEL_GRADIENT).value(0, "train")
    assert gradient * 0.5 == pytest.approx(witness.change("hidden/kernel:0"), abs=1e-6)


@pytest.mark.parametrize(("name", "counts"), [("CALL_MODEL_FN", None), ("DIFFERENTIATE", {"train": 2})])
def test_a_hook_point_that_has_moved_is_named_once(
    record, tmp_path, monkeypatch, warnings_said, name, counts
):
    monkeypatch.setattr(private, name, "_moved")
    with record() as recorded:
        assert not warnings_said()
        for folder in "ab":
            estimator(tmp_path / folder).train(batches(1))
    (warning,) = warnings_said()
    assert f"tensorflow {tf.__version__} has no" in warning
    assert (recorded.counts if recorded.folder.exists() else None) == counts


def test_the_example(tmp_path):
    code = (ROOT / "examples" / "estimator_digits.py").read_text()
    assert "otel" not in code.lower()
    result = python(code, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR=tmp_path / "run")
    recorded = Recorded(tmp_path / "run")
    assert recorded.counts == {"train": 400, "eval": 6}
    assert result.stdout.split()[-1] == f"{recorded.values('accuracy', 'eval')[-1]:.1%}"
    assert recorded.values("accuracy", "eval")[-1] > 0.94
    assert recorded.summary("gradients/dnn/hiddenlayer_0/kernelGrad").count == 64 * 64
