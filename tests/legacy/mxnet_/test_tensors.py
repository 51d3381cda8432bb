"""Weights, gradients, activations, and arrays that are saved by hand."""

import copy
import json

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import otel_ml
from tests.legacy.mxnet_.nets import (
    BATCH,
    GRADIENT,
    WEIGHT,
    backward,
    batch,
    criterion,
    loader,
    net,
    train,
    trainer_for,
)
from tests.smdebug_oracle import DATA, read_with_smdebug


def value(recorded, name, step=0, mode="train"):
    return recorded.run.tensor(name).value(step, mode)


def test_smdebug_reads_the_names_that_it_would_have_written(record):
    theirs = json.loads((DATA / "expected" / "mxnet_gluon.json").read_text())
    with mx.name.NameManager():  # Gluon's counters start anew.
        model, score = nn.HybridSequential(), gluon.loss.SoftmaxCrossEntropyLoss()
        model.add(nn.Dense(6, "relu"), nn.Dense(3))
    model.initialize()
    with record(collections="all", save_interval=2) as recorded:
        trainer, losses = trainer_for(model), []
        for x, y in loader(4):
            with autograd.record():
                losses.append(score(model(x), y))
            losses[-1].backward()
            trainer.step(BATCH)
        score(model(x), y)
    ours = read_with_smdebug(recorded.folder)
    assert ours["steps"] == theirs["steps"]
    assert set(ours["tensors"]) == set(theirs["tensors"])
    for name in ("weights", "biases", "gradients", "losses"):
        for key in ("include_regex", "tensor_names"):
            assert ours["collections"][name][key] == theirs["collections"][name][key]
    loss = ours["tensors"]["softmaxcrossentropyloss0_output_0"][1]["value"]
    assert (loss["shape"], loss["first"]) == ([BATCH], pytest.approx(losses[2].asnumpy()))


@pytest.mark.parametrize("hybridized", [False, True])
def test_deferred_weights_are_read_once_they_exist_and_gradients_before_clipping(record, hybridized):
    model = net(deferred=True)
    model.hybridize(hybridized)
    with record(collections=["weights", "gradients"]) as recorded:
        trainer = trainer_for(model)
        backward(model, *batch())
        weights, gradient = model[0].weight.data().asnumpy(), model[0].weight.grad().asnumpy()
        model[0].weight.grad()[:] *= 0.01
        trainer.step(BATCH)
    np.testing.assert_array_equal(value(recorded, WEIGHT), weights)
    np.testing.assert_array_equal(value(recorded, GRADIENT), gradient)


def test_the_inputs_and_outputs_of_blocks(record):
    model, (x, y) = net(), batch()
    hidden, output = model[0](x).asnumpy(), model(x).asnumpy()
    with record(collections=["inputs", "outputs", "layers"]) as recorded:
        train(model, [(x, y)])
    np.testing.assert_array_equal(value(recorded, "net_input_0"), x.asnumpy())
    np.testing.assert_array_equal(value(recorded, "net_dense0_output_0"), hidden)
    np.testing.assert_array_equal(value(recorded, "net_output_0"), output)
    assert value(recorded, "net_dense0_relu_input_0").min() < 0


def test_a_hybridized_model_shows_only_its_ends_and_says_so(record, tmp_path, warnings_said):
    model = net()
    model.hybridize()
    with record(collections=["outputs", "layers"]) as recorded:
        train(model, loader(3))
        model.export(str(tmp_path / "model"))
    assert recorded.run.tensor_names(regex="^net") == ["net_output_0"]
    (warning,) = warnings_said()
    assert "hybridized" in warning


def test_a_recurrent_model_with_sparse_gradients(record):
    class Tagger(gluon.Block):
        def __init__(self):
            super().__init__(prefix="tagger_")
            with self.name_scope():
                self.embed, self.cell = nn.Embedding(50, 3, sparse_grad=True), gluon.rnn.LSTM(3, layout="NTC")

        def forward(self, ids):
            return self.cell(self.embed(ids), self.cell.begin_state(len(ids)))

    model = Tagger()
    model.initialize()
    with record(collections="all") as recorded:
        trainer = trainer_for(model, "adam")
        with autograd.record():
            loss = model(nd.array([[1, 1, 7], [7, 9, 1]]))[0].sum()
        loss.backward()
        gradient = model.embed.weight.grad().asnumpy()
        trainer.step(2)
    np.testing.assert_array_equal(value(recorded, "gradient/tagger_embedding0_weight"), gradient)
    assert value(recorded, "tagger_output_1_0").shape == (1, 2, 3)
    assert value(recorded, "optimizer/tagger_embedding0_weight/state_0").any()
    assert (recorded.values("tokens"), recorded.values("batch_size")) == ([6], [2])


def test_parameters_outside_any_block(record):
    parameter = gluon.Parameter("lone_weight", shape=3, init="ones")
    parameter.initialize()
    with record(collections=["weights", "gradients"]) as recorded:
        trainer = gluon.Trainer([parameter], "sgd")
        for _ in range(3):
            with autograd.record():
                loss = (parameter.data() ** 2).sum()
            loss.backward()
            trainer.step(1)
    assert recorded.counts == {"train": 3}
    assert value(recorded, "lone_weight").tolist() == [1] * 3
    assert value(recorded, "gradient/lone_weight").tolist() == [2] * 3


def test_a_copy_does_not_report_as_the_model_in_training(record):
    model, (x, _) = net(), batch()
    teacher = copy.deepcopy(model)
    teacher[0].weight.data()[:] = 7
    expected = model[0].weight.data().asnumpy()
    with record(collections=["weights"]) as recorded:
        trainer = trainer_for(model)
        train(model, [(x, teacher(x).argmax(1))], trainer)
    assert recorded.counts == {"train": 1}
    np.testing.assert_array_equal(value(recorded, WEIGHT), expected)
    assert (value(recorded, WEIGHT + "#2") == 7).all()


def test_a_loss_block_that_is_made_for_each_batch_keeps_one_name(record):
    model = net()
    with record(save_interval=1) as recorded:
        for x, y in loader(4):
            gluon.loss.SoftmaxCrossEntropyLoss()(model(x), y)
    (name,) = recorded.run.tensor_names(collection="losses")
    assert recorded.run.tensor(name).steps("eval") == [0, 1, 2, 3]


def test_a_loss_inside_the_model_scores_evaluation(record):
    class Scored(gluon.Block):
        def __init__(self):
            super().__init__()
            self.net, self.score = net(), criterion()

        def forward(self, x, y):
            return self.score(self.net(x), y)

    model = Scored()
    with record() as recorded:
        scores = [model(x, y).mean().asscalar() for x, y in loader(4)]
    assert recorded.values("loss", "eval") == pytest.approx(scores)


@pytest.mark.parametrize("instrument", [True, False])
def test_watch_names_a_model(record, instrument):
    model = net()
    before = model[0].weight.data().asnumpy()
    with record(instrument=instrument) as recorded:
        otel_ml.watch(model, "student")
        with otel_ml.step():
            train(model, [batch()])
    assert recorded.summary("student_dense0_weight") == otel_ml.summarize(before)
    gradient = model[0].weight.grad().asnumpy()
    assert recorded.summary("gradient/student_dense0_weight") == otel_ml.summarize(gradient)


@pytest.mark.parametrize("instrument", [True, False])
def test_arrays_are_saved_by_hand(record, warnings_said, instrument):
    matrix = nd.arange(6).reshape(2, 3)
    with record(collections=["mine"], instrument=instrument) as recorded:
        for number in range(4):
            with otel_ml.step():
                scalar = nd.array([number])
                otel_ml.save_scalar("number", scalar)
                scalar += 10
                otel_ml.save_scalar("matrix", matrix)
                otel_ml.save_tensor("dense", matrix, "mine")
                otel_ml.save_tensor("half", matrix.astype("float16"), "mine")
                otel_ml.save_tensor("rows", matrix.tostype("row_sparse"), "mine")
                otel_ml.save_tensor("csr", matrix.tostype("csr"), "mine")
    assert recorded.values("number") == [0, 1, 2, 3]
    for name in ("dense", "half", "rows", "csr"):
        np.testing.assert_array_equal(value(recorded, name), matrix.asnumpy())
    (warning,) = warnings_said()
    assert "use save_tensor" in warning
