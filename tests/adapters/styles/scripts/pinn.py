"""A physics-informed network for u' = -u: Adam first, and then L-BFGS with a closure."""

import json

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
inside = torch.linspace(0, 2, 24)[:, None].requires_grad_()
mse = nn.MSELoss()


def physics_loss():
    u = net(inside)
    (slope,) = torch.autograd.grad(u.sum(), inside, create_graph=True)
    return mse(slope, -u) + mse(net(torch.zeros(1, 1)), torch.ones(1, 1))


losses = []
adam = torch.optim.Adam(net.parameters(), 1e-2)
for _ in range(40):
    adam.zero_grad()
    loss = physics_loss()
    loss.backward()
    adam.step()
    losses.append(loss.item())

lbfgs = torch.optim.LBFGS(net.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def closure():
    lbfgs.zero_grad()
    loss = physics_loss()
    loss.backward()
    losses[-1] += loss.item()
    return loss


for _ in range(5):
    losses.append(0.0)
    lbfgs.step(closure)

with torch.no_grad():
    print((net(inside) - (-inside).exp()).abs().max().item())
print(json.dumps({"train": {"loss": losses, "batch_size": [24] * 45}, "predict": {"batch_size": [24]}}))
