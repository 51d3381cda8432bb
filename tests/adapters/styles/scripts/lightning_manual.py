"""An adversarial autoencoder in Lightning, with manual optimisation and a validation that logs nothing."""

import json

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
train, evaluated = [], []


def fooled(logits, label):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.coder = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 6))
        self.judge = nn.Sequential(nn.Linear(3, 8), nn.LeakyReLU(), nn.Linear(8, 1))

    def learn(self, optimizer, loss_of):
        self.toggle_optimizer(optimizer)
        loss = loss_of()
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)
        return loss.item()

    def training_step(self, x):
        for_coder, for_judge = self.optimizers()
        encode, prior = self.coder[0], torch.randn(len(x), 3)
        first = self.learn(for_coder, lambda: F.mse_loss(self.coder(x), x) + fooled(self.judge(encode(x)), 1))
        second = self.learn(
            for_judge, lambda: fooled(self.judge(encode(x)), 0) + fooled(self.judge(prior), 1)
        )
        self.log("coder_loss", first)
        train.append(first + second)

    def validation_step(self, x):
        loss = F.mse_loss(self.coder(x), x)
        if not self.trainer.sanity_checking:
            evaluated.append(loss.item())

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), 1e-2) for each in (self.coder, self.judge)]


points = torch.randn(200, 2) @ torch.randn(2, 6)
trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, enable_progress_bar=False)
trainer.fit(Autoencoder(), DataLoader(points[:160], 16, shuffle=True), DataLoader(points[160:], 20))
print(json.dumps({"train": {"loss": train, "batch_size": [16] * 30}, "eval": {"loss": evaluated}}))
