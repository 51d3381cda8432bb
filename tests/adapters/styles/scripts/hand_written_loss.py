"""Regression in a notebook's style: whole arrays, a loss by hand, and a test with no `no_grad` or `eval`."""

import json

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(100, 3)
y = x @ torch.randn(3, 1)
model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 2e-2)
losses = []
for epoch in range(40):
    loss = ((model(x[:60]) - y[:60]) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if epoch % 10 == 5:
        print(((model(x[60:]) - y[60:]) ** 2).mean().item())

print(json.dumps({"train": {"loss": losses, "batch_size": [60] * 40}, "eval": {"batch_size": [40] * 4}}))
