"""Small LightningModules that note what they really did."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate

import otel_ml

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}

# The ways in which a trainer can be heard: `init`'s settings, and whether it is given the callback.
WAYS = {
    "automatic": ({}, False),
    "both": ({}, True),
    "callback": ({"instrument": False}, True),
    "callback-with-torch": ({"disabled_adapters": "lightning,transformers"}, True),
    "without-torch": ({"disabled_adapters": "torch"}, False),
}


def loader(batches, size=4, wait=None):
    def collate(samples):
        wait()
        return default_collate(samples)

    generator = torch.Generator().manual_seed(1)
    x = torch.randn(int(batches * size), 4, generator=generator)
    return DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), size, collate_fn=collate if wait else None)


def trainer(*callbacks, explicit=False, package=pl, **options):
    listed = [*callbacks, *([otel_ml.callback(package.__name__.split(".")[0])] if explicit else [])]
    saves = any(isinstance(each, package.callbacks.Checkpoint) for each in listed)
    defaults = {**QUIET, "max_epochs": 1, "enable_checkpointing": saves}
    return package.Trainer(callbacks=listed, **{**defaults, **options})


class Classifying:
    """It never calls `self(x)`, and its loss is no module."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.losses, self.gradients, self.eval_losses = {}, {}, []

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        share = (loss / self.trainer.accumulate_grad_batches).item()
        self.losses[self.global_step] = self.losses.get(self.global_step, 0) + share
        return loss

    def on_before_optimizer_step(self, optimizer):
        if (gradient := self.net[0].weight.grad) is not None:
            self.gradients[self.global_step] = gradient.clone()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss(batch)
        if not self.trainer.sanity_checking:
            self.eval_losses.append(loss.item())
        self.log("val_loss", loss)
        return loss

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Lit(Classifying, pl.LightningModule):
    pass


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.judge = nn.Linear(4, 4), nn.Linear(4, 1)
        self.losses, self.gradients = [], []

    def training_step(self, batch):
        for_maker, for_judge = self.optimizers()
        fake = self.maker(batch[0])
        judge_loss = self.judge(fake.detach()).mean() - self.judge(batch[0]).mean()
        for_judge.zero_grad()
        self.manual_backward(judge_loss)
        judge_gradient = self.judge.weight.grad.clone()
        self.clip_gradients(for_judge, 0.01, "norm")
        for_judge.step()
        maker_loss = -self.judge(fake).mean()
        for_maker.zero_grad()
        self.manual_backward(maker_loss)
        for_maker.step()
        self.losses.append(judge_loss.item() + maker_loss.item())
        self.gradients.append((judge_gradient, self.maker.weight.grad.clone()))

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), lr=0.1) for each in (self.maker, self.judge)]
