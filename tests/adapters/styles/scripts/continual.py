"""Elastic weight consolidation: between tasks, backward passes only measure how much each weight matters."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.2)
anchors, train, measured = [], [], []
for task in range(3):
    points = torch.randn(160, 6)
    dataset = TensorDataset(points, (points[:, task] > 0).long())
    model.train()
    for x, y in DataLoader(dataset, 16, shuffle=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y) + sum((f * (p - old) ** 2).sum() for p, old, f in anchors)
        loss.backward()
        optimizer.step()
        train.append(loss.item())
    model.eval()
    fisher = [torch.zeros_like(each) for each in model.parameters()]
    for x, y in DataLoader(dataset, 40):
        model.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        measured.append(loss.item())
        for total, each in zip(fisher, model.parameters(), strict=True):
            total += each.grad**2
    anchors += [(p, p.detach().clone(), f) for p, f in zip(model.parameters(), fisher, strict=True)]

print(json.dumps({"train": {"loss": train, "batch_size": [16] * 30}, "eval": {"loss": measured}}))
