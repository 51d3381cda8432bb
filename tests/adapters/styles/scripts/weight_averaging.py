"""Stochastic weight averaging, with a last run through the loader for the batch norms' statistics."""

import json

import torch
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, update_bn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(168, 6)
labels = (features[:, 0] > 0).long()
loader = DataLoader(TensorDataset(features[:128], labels[:128]), 16, shuffle=True)
held_out = DataLoader(TensorDataset(features[128:], labels[128:]), 20)
model = nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
averaged, criterion = AveragedModel(model), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), 0.2)
scheduler = SWALR(optimizer, swa_lr=0.05, anneal_epochs=2)
train = []
for epoch in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        train.append(loss.item())
    if epoch > 1:
        averaged.update_parameters(model)
        scheduler.step()

update_bn(loader, averaged)
averaged.eval()
with torch.no_grad():
    print([criterion(averaged(x), y).item() for x, y in held_out])

print(json.dumps({"train": {"loss": train}, "inference": 10}))
