"""Small Gluon models, their data and their loops."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

BATCH = 4
WEIGHT, GRADIENT = "net_dense0_weight", "gradient/net_dense0_weight"


def arrays(samples):
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(samples, 5)), generator.integers(3, size=samples)
    return x.astype("float32"), y.astype("float32")


def batch(samples=BATCH):
    return tuple(map(mx.nd.array, arrays(samples)))


def loader(count, short_by=0, **settings):
    return gluon.data.DataLoader(
        gluon.data.ArrayDataset(*arrays(count * BATCH - short_by)), BATCH, **settings
    )


def net(prefix="net_", *, deferred=False, devices=None):
    mx.random.seed(0)
    model = nn.HybridSequential(prefix=prefix)
    with model.name_scope():
        model.add(
            nn.Dense(6, "relu", in_units=0 if deferred else 5), nn.Dense(3, in_units=0 if deferred else 6)
        )
    model.initialize(mx.init.Xavier(), ctx=devices)
    return model


def criterion():
    return gluon.loss.SoftmaxCrossEntropyLoss(prefix="softmaxcrossentropyloss0_")


def trainer_for(model, optimizer="sgd", **settings):
    return gluon.Trainer(model.collect_params(), optimizer, {"learning_rate": 0.5, **settings})


def backward(model, x, y):
    with autograd.record():
        loss = criterion()(model(x), y)
    loss.backward()
    return loss


def train(model, batches, trainer=None):
    trainer, losses = trainer or trainer_for(model), []
    for x, y in batches:
        losses.append(backward(model, x, y))
        trainer.step(len(x))
    return [mean(each) for each in losses]


def mean(*losses):
    values = np.concatenate([each.asnumpy().ravel() for each in losses])
    return values.sum(dtype=float) / values.size
