"""Adversarial training. The attack calls `backward` for its perturbation, in training and in the test."""

import json

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(200, 6)
labels = (features[:, 0] > 0).long()
loader = DataLoader(TensorDataset(features[:160], labels[:160]), 16, shuffle=True)
held_out = DataLoader(TensorDataset(features[160:], labels[160:]), 20)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.2)


def attack(x, y, radius=0.1):
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(3):
        nn.CrossEntropyLoss()(model(x + delta), y).backward()
        delta.data = (delta + radius / 2 * delta.grad.sign()).clamp(-radius, radius)
        delta.grad.zero_()
    return delta.detach()


def epoch(batches, learns):
    losses = []
    model.train(learns)
    for x, y in batches:
        loss = nn.CrossEntropyLoss()(model(x + attack(x, y)), y)
        if learns:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    return losses


train, evaluated = [], []
for _ in range(3):
    train += epoch(loader, True)
    evaluated += epoch(held_out, False)

truth = {
    "train": {"loss": train, "batch_size": [16] * 30},
    "eval": {"loss": evaluated, "batch_size": [20] * 6},
}
print(json.dumps(truth))
