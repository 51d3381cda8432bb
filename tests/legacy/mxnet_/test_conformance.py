import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn

from tests.adapters.conformance import Conformance
from tests.legacy.mxnet_.nets import backward, loader, mean, trainer_for


class Call(gluon.Block):
    """Runs the user's code in the middle of a forward pass."""

    action = None

    def forward(self, x):
        Call.action()
        return x


class TestMXNet(Conformance):
    module = "mxnet"

    def build(self):
        mx.random.seed(0)
        model = nn.Sequential(prefix="net_")
        with model.name_scope():
            model.add(nn.Dense(8, "relu", in_units=5), nn.BatchNorm(in_channels=8), nn.Dropout(0.2))
            model.add(Call(), nn.Dense(3, in_units=8))
        model.initialize(mx.init.Xavier())
        return model

    def train(self, model, steps, on_step=lambda number: None):
        schedule = mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.01)
        trainer, losses = trainer_for(model, "adam", learning_rate=0.01, lr_scheduler=schedule), []
        Call.action = lambda: on_step(len(losses))
        trained = [each for each in model.collect_params().values() if each.grad_req != "null"]
        for x, y in loader(steps, shuffle=True):
            loss = backward(model, x, y)
            gluon.utils.clip_global_norm([each.grad() for each in trained], 0.5)
            trainer.step(len(x))
            losses.append(float(mean(loss)))
        return losses

    def weights(self, model):
        parameters = model.collect_params().items()
        return {name: each.data().asnumpy() for name, each in parameters if each.grad_req != "null"}

    def random_state(self):
        """MXNet does not show it, but what it draws next does."""
        return mx.nd.random.uniform(shape=8).asnumpy().tolist()

    def patchable(self):
        return [
            *(gluon.Block, gluon.HybridBlock, gluon.Trainer, gluon.data.DataLoader, gluon.utils),
            *(mx.nd.NDArray, mx.autograd, mx.io.DataIter, mx.optimizer.Optimizer),
        ]
