"""Differentiable architecture search: one optimizer learns from held-out batches, the other from the rest."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.choices = nn.ModuleList(nn.Linear(6, 2) for _ in range(3))
        self.shares = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return sum(share * each(x) for share, each in zip(self.shares.softmax(0), self.choices, strict=True))

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)


def batches():
    x = torch.randn(160, 6)
    return DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), 16, shuffle=True)


model, training, held_out = Mixed(), batches(), batches()
for_shares, for_weights = (
    torch.optim.Adam([model.shares], 1e-2),
    torch.optim.SGD(model.choices.parameters(), 0.3),
)
train, evaluated = [], []
for _ in range(3):
    model.train()
    for batch in training:
        train.append(0.0)
        for optimizer, (x, y) in ((for_shares, next(iter(held_out))), (for_weights, batch)):
            optimizer.zero_grad()
            loss = model.loss(x, y)
            loss.backward()
            optimizer.step()
            train[-1] += loss.item()
    model.eval()
    with torch.no_grad():
        evaluated += [model.loss(x, y).item() for x, y in held_out]

print(json.dumps({"train": {"loss": train}, "eval": {"loss": evaluated}}))
