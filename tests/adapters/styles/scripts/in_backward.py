"""An optimizer for each parameter, which steps within the backward pass to save memory."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(160, 6)
loader = DataLoader(TensorDataset(features, (features[:, 0] > 0).long()), 16, shuffle=True)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
optimizers = {each: torch.optim.Adam([each], 1e-2) for each in model.parameters()}


def update(parameter):
    optimizers[parameter].step()
    optimizers[parameter].zero_grad()


for each in model.parameters():
    each.register_post_accumulate_grad_hook(update)

train, evaluated = [], []
for _ in range(3):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        train.append(loss.item())
    with torch.no_grad():
        evaluated += [F.cross_entropy(model(x), y).item() for x, y in loader]

print(json.dumps({"train": {"loss": train, "batch_size": [16] * 30}, "eval": {"loss": evaluated}}))
