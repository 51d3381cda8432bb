"""Which steps a Gluon loop has, and what they say."""

import contextlib
import time
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.contrib import amp
from mxnet.gluon import nn

import otel_ml
from otel_ml.adapters.mxnet import private
from tests.legacy.mxnet_.nets import (
    BATCH,
    GRADIENT,
    WEIGHT,
    arrays,
    backward,
    batch,
    criterion,
    loader,
    mean,
    net,
    train,
    trainer_for,
)
from tests.recorded import ROOT, Recorded, python

DEVICES = [mx.cpu(0), mx.cpu(1)]


@pytest.mark.parametrize("hybridized", [False, True])
def test_training_evaluation_and_prediction(record, tmp_path, hybridized):
    model, losses, scores = net(deferred=True), [], []
    model.hybridize(hybridized, static_alloc=True)
    with record() as recorded:
        trainer = trainer_for(model, momentum=0.9)
        for _ in range(2):
            losses += train(model, loader(3, short_by=1), trainer)
            model.save_parameters(str(tmp_path / "model.params"))
            scores += [mean(criterion()(model(x), y)) for x, y in loader(2)]
        for _ in range(3):
            model(batch(2)[0])
    assert recorded.counts == {"train": 6, "eval": 4, "predict": 3}
    assert (recorded.values("loss"), recorded.values("loss", "eval")) == (losses, scores)
    assert recorded.values("batch_size") == [4, 4, 3] * 2
    assert recorded.values("batch_size", "predict") == [2] * 3
    assert recorded.values("learning_rate") == [0.5] * 6
    assert set(recorded.phases()) == {"data", "forward", "backward", "optimizer", "checkpoint", "other"}
    assert {"optimizer": "SGD", "lr": 0.5, "momentum": 0.9}.items() <= recorded.run.hyperparameters.items()


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 1, "thread_pool": True}])
def test_the_wait_for_data_and_the_blocks_that_transform_it(record, workers):
    double = nn.Lambda(lambda x: x * 2)

    def slow(x):
        time.sleep(0.02)
        return double(nd.array(x))

    data = gluon.data.ArrayDataset(*arrays(3 * BATCH)).transform_first(slow)
    with record() as recorded:
        train(net(), gluon.data.DataLoader(data, BATCH, prefetch=0 if not workers else 1, **workers))
    assert recorded.counts == {"train": 3}
    assert recorded.run.workers() == ["worker_0"]
    assert recorded.phases()["data"][0] > 0.02


def test_a_data_iterator_that_is_reset(record):
    model, data = net(), mx.io.NDArrayIter(*arrays(3 * BATCH), BATCH)
    with record() as recorded:
        trainer = trainer_for(model)
        for _ in range(2):
            data.reset()
            train(model, ((each.data[0], each.label[0]) for each in data), trainer)
            data.reset()
            for each in data:
                model(each.data[0])
    assert recorded.counts == {"train": 6, "eval": 6}
    assert (recorded.phases()["data"] > 0).all()


@pytest.mark.parametrize("with_loader", [True, False])
def test_accumulation_makes_one_step_of_each_update(record, with_loader):
    model, means, gradients = net(), [], []
    model.collect_params().setattr("grad_req", "add")
    batches = loader(7, short_by=2) if with_loader else list(loader(7, short_by=2))
    with record(collections=["gradients"], save_interval=1) as recorded:
        trainer, group = trainer_for(model), []
        for number, (x, y) in enumerate(batches, 1):
            group.append(backward(model, x, y))
            if number % 3 == 0 or number == 7:
                gradients.append(model[0].weight.grad().asnumpy())
                trainer.step(sum(map(len, group)))
                model.collect_params().zero_grad()
                means.append(mean(*group))
                group = []
    assert recorded.values("loss") == pytest.approx(means)
    assert recorded.values("batch_size") == [12, 12, 2]
    for number, expected in enumerate(gradients):
        np.testing.assert_array_equal(recorded.run.tensor(GRADIENT).value(number, "train"), expected)


@pytest.mark.parametrize("with_loader", [True, False])
@pytest.mark.parametrize("together", [True, False])
def test_several_devices_make_one_step(record, with_loader, together):
    alone = net()
    model, scores = net(devices=DEVICES, prefix="net_"), []
    for own, other in zip(model.collect_params().values(), alone.collect_params().values(), strict=True):
        own.set_data(other.data())
    expected = mean(backward(alone, *next(iter(loader(2)))))
    batches = loader(2) if with_loader else list(loader(2))

    def losses_of(x, y):
        parts = zip(*(gluon.utils.split_and_load(each, DEVICES) for each in (x, y)), strict=True)
        return [score(model(x), y) for x, y in parts]

    with record(collections=["gradients"]) as recorded:
        trainer, score = trainer_for(model), criterion()
        for x, y in batches:
            with autograd.record():
                losses = losses_of(x, y)
            autograd.backward(losses) if together else [each.backward() for each in losses]
            trainer.step(BATCH)
        scores = [mean(*losses_of(x, y)) for x, y in batches]
    assert recorded.counts == {"train": 2, "eval": 2}
    assert recorded.values("loss")[0] == pytest.approx(expected)
    assert recorded.values("loss", "eval") == pytest.approx(scores)
    assert recorded.values("batch_size") == recorded.values("batch_size", "eval") == [BATCH] * 2
    gradient = recorded.run.tensor(GRADIENT).value(0, "train")
    np.testing.assert_allclose(gradient, alone[0].weight.grad().asnumpy(), atol=1e-6)


def test_a_reduced_a_weighted_and_a_changed_loss(record):
    model, (x, y), expected = net(), batch(), []
    with record() as recorded:
        trainer = trainer_for(model)
        for kind in ("mean", "weighted", "changed"):
            with autograd.record():
                loss = criterion()(model(x), y)
                head = loss.mean() if kind == "mean" else loss
            head.backward(nd.full(BATCH, 3) if kind == "weighted" else None)
            trainer.step(BATCH)
            expected.append(mean(loss) * (3 if kind == "weighted" else 1))
            loss[:] = 0
    assert recorded.values("loss") == pytest.approx(expected)


@pytest.mark.parametrize("other_trainer", [False, True])
def test_updates_by_hand(record, other_trainer):
    model, losses = net(), []
    with record() as recorded:
        other = trainer_for(net("other_")) if other_trainer else None
        for x, y in loader(5):
            losses.append(mean(backward(model, x, y)))
            for each in model.collect_params().values():
                each.data()[:] -= 0.1 * each.grad()
        del other
    assert recorded.values("loss") == losses
    assert recorded.summary(GRADIENT, 2).l2 > 0


def test_trainers_that_take_turns_share_a_step(record):
    forger, judge = net("forger_"), nn.Dense(1, in_units=3, prefix="judge_")
    judge.initialize()
    score, (x, _), gradients = gluon.loss.SigmoidBCELoss(), batch(), []
    with record(collections=["gradients"], save_interval=1) as recorded:
        forging, judging = trainer_for(forger), trainer_for(judge)
        for _ in range(3):
            with autograd.record():
                fake = forger(x)
                loss = score(judge(fake.detach()), nd.zeros(BATCH))
                loss = loss + score(judge(nd.ones((BATCH, 3))), nd.ones(BATCH))
            loss.backward()
            gradients.append(judge.weight.grad().asnumpy())
            judging.step(BATCH)
            with autograd.record():
                loss = score(judge(fake), nd.ones(BATCH))
            loss.backward()
            forging.step(BATCH)
    assert recorded.counts == {"train": 3}
    for number, expected in enumerate(gradients):
        np.testing.assert_array_equal(
            recorded.run.tensor("gradient/judge_weight").value(number, "train"), expected
        )
        assert recorded.summary("gradient/forger_dense0_weight", number).l2 > 0


def test_a_trainer_that_is_older_than_the_run(record):
    model = net()
    model.collect_params().setattr("grad_req", "add")
    trainer = trainer_for(model)
    with record() as recorded:
        for _ in range(2):
            for x, y in loader(4):
                backward(model, x, y)
            trainer.step(4 * BATCH)
    assert recorded.values("batch_size") == [16, 16]


@pytest.mark.parametrize("trains", [True, False])
def test_a_call_that_only_initialises_a_model_is_no_step(record, trains):
    with record() as recorded:
        model = net(deferred=True)
        model(batch()[0])
        train(model, loader(2)) if trains else model(batch()[0])
    assert recorded.counts == ({"train": 2} if trains else {"predict": 2})


def test_a_scheduler_is_never_asked_by_us(record):
    class Halving(mx.lr_scheduler.LRScheduler):
        calls = 0

        def __call__(self, number):
            self.calls += 1
            return 0.5**number

    def calls():
        model, schedule = net(), Halving(0.5)
        model[0].bias.lr_mult = 2.0
        train(model, loader(3), trainer_for(model, lr_scheduler=schedule))
        return schedule.calls

    off = calls()
    with record() as recorded:
        assert calls() == off
    assert recorded.values("learning_rate") == [0.5, 0.25, 0.125]


@pytest.mark.parametrize("check", [True, False])
def test_the_programs_clipping_gives_every_step_a_norm(record, check):
    model, norms = net(), []
    with record() as recorded:
        trainer = trainer_for(model)
        for x, y in loader(5):
            backward(model, x, y)
            gradients = [each.grad() for each in model.collect_params().values()]
            norm = gluon.utils.clip_global_norm(gradients, 0.01, check_isfinite=check)
            norms.append(norm if check else norm.asscalar())
            trainer.step(BATCH)
    assert recorded.values("grad_norm") == pytest.approx(norms, rel=1e-5)


def test_a_loss_scale_is_taken_out_and_an_overflow_is_a_skipped_step(record):
    model, (x, y) = net(), batch()
    expected = mean(backward(model, x, y)), model[0].weight.grad().asnumpy()
    with record(collections=["gradients"], save_interval=1) as recorded:
        trainer = trainer_for(model)
        # As `amp.init_trainer` does, which needs the whole of MXNet patched for good.
        trainer._amp_loss_scaler, trainer._amp_original_scale = amp.loss_scaler.LossScaler(), 1.0
        for factor in (1, 1e36):
            with autograd.record(), amp.scale_loss(criterion()(model(x), y) * factor, trainer) as scaled:
                autograd.backward(scaled)
            trainer.step(BATCH)
    assert recorded.values("loss")[0] == pytest.approx(expected[0])
    np.testing.assert_allclose(recorded.run.tensor(GRADIENT).value(0, "train"), expected[1], atol=1e-6)
    assert recorded.run.tensor(GRADIENT).steps("train") == [0]
    assert [span["ml.step"] for span in recorded.spans if span.get("ml.step.skipped")] == [1]


def test_an_ordinary_step_waits_for_nothing_but_an_older_loss(record, monkeypatch):
    model, (x, y), waits, losses = net(), batch(), [], []
    with record(save_interval=1000) as recorded:
        trainer = trainer_for(model)
        train(model, [(x, y)] * 3, trainer)
        original = nd.NDArray.asnumpy

        def asnumpy(array):
            values = original(array)
            waits.append((len(losses), values))
            return values

        monkeypatch.setattr(nd.NDArray, "asnumpy", asnumpy)
        monkeypatch.setattr(nd, "waitall", None)
        for _ in range(8):
            losses.append(backward(model, x, y))
            trainer.step(BATCH)
        monkeypatch.undo()
    assert len(waits) == 8
    for queued, values in waits[2:]:
        np.testing.assert_array_equal(values, losses[queued - 2].asnumpy())
    assert recorded.values("loss")[3:] == [mean(each) for each in losses]


@pytest.mark.parametrize("fails_at", [0, 5], ids=["summarised", "ordinary"])
def test_an_operators_late_error_still_reaches_the_program(record, fails_at):
    model, (x, y) = net(), batch()
    with record(), pytest.raises(mx.MXNetError, match="scale parameter in gaussian"):
        trainer = trainer_for(model)
        for number in range(9):
            backward(model, x + nd.random.normal(0, -1 if number == fails_at else 1, x.shape), y)
            trainer.step(BATCH)
        nd.waitall()
    for _ in range(10):  # Let no error be left for the next test.
        with contextlib.suppress(mx.MXNetError):
            nd.waitall()


def test_steps_marked_by_hand_still_get_the_loss_and_phases(record):
    model, losses = net(), []
    with record() as recorded:
        trainer = trainer_for(model)
        for each in otel_ml.steps(loader(3)):
            losses += train(model, [each], trainer)
    assert recorded.values("loss") == losses
    assert {"data", "forward", "backward", "optimizer"} < set(recorded.phases())
    assert recorded.summary(WEIGHT, 2).count == recorded.summary(GRADIENT, 2).count == 30


def test_a_model_that_takes_a_batch_of_its_own_kind(record):
    class Unpacking(gluon.Block):
        def __init__(self):
            super().__init__()
            self.net = net()

        def forward(self, sample):
            return self.net(sample.x)

    model = Unpacking()
    with record() as recorded:
        for x, y in loader(2):
            criterion()(model(SimpleNamespace(x=x)), y)
    assert recorded.counts == {"eval": 2}


def test_gluons_own_estimator(record):
    from mxnet.gluon.contrib.estimator import Estimator

    model = net()
    with record() as recorded:
        fitter = Estimator(model, criterion(), trainer=trainer_for(model), context=mx.cpu())
        fitter.fit(loader(3), loader(2), epochs=2)
    assert recorded.counts == {"train": 6, "eval": 4}


def test_the_numpy_interface(record):
    mx.npx.set_np()
    try:
        with record(collections="all") as recorded:
            losses = train(net(), loader(3))
            otel_ml.save_scalar("one", mx.np.array(1.0))
    finally:
        mx.npx.reset_np()
    assert recorded.values("loss") == losses
    assert recorded.values("one") == [1]
    assert recorded.summary(GRADIENT).count == 30


def test_a_private_name_that_has_moved_is_named_once(record, monkeypatch, warnings_said):
    monkeypatch.setattr(private, "PARAMETERS", "_moved")
    with record() as recorded:
        for prefix in ("net_", "other_"):
            train(net(prefix), loader(2))
    (warning,) = warnings_said()
    assert "mxnet 1.9.1 has no Trainer._moved" in warning
    assert recorded.counts == {"train": 4}
    assert recorded.summary(GRADIENT).count == 30


def test_the_example(tmp_path):
    code = (ROOT / "examples" / "mxnet_digits.py").read_text()
    assert "otel" not in code.lower()
    result = python(code, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR=tmp_path / "run")
    recorded = Recorded(tmp_path / "run")
    assert float(result.stdout.split()[-1].rstrip("%")) > 93
    assert recorded.counts == {"train": 8 * 45, "eval": 8 * 3}
    assert sum(recorded.values("batch_size")) == 8 * 1437
