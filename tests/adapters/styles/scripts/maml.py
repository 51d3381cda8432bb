"""Meta-learning on sine waves: inner steps by `autograd.grad`, of the second order and then of the first."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)


def task():
    x, height = torch.rand(20, 1) * 4 - 2, 1 + torch.rand(())
    y = height * x.sin()
    return x[:10], y[:10], x[10:], y[10:]


def adapt(x, y, second_order):
    weights = dict(model.named_parameters())
    for _ in range(2):
        loss = F.mse_loss(functional_call(model, weights, x), y)
        slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=second_order)
        weights = {name: weights[name] - 0.02 * slope for name, slope in zip(weights, slopes, strict=True)}
    return weights


losses = []
for iteration in range(30):
    total = 0
    for _ in range(3):
        support_x, support_y, query_x, query_y = task()
        weights = adapt(support_x, support_y, second_order=iteration < 15)
        total = total + F.mse_loss(functional_call(model, weights, query_x), query_y) / 3
    optimizer.zero_grad()
    total.backward()
    optimizer.step()
    losses.append(total.item())

print(json.dumps({"train": {"loss": losses}}))
