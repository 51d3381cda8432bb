"""Private training with `torch.func`: each sample's gradient is clipped, and `backward` is never called."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value, vmap
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(160, 5)
loader = DataLoader(TensorDataset(features, (features[:, 0] > 0).long()), 16, shuffle=True)
model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.5)


def loss_of_one(weights, x, y):
    return F.cross_entropy(functional_call(model, weights, x[None]), y[None])


updates = 0
for _ in range(3):
    for x, y in loader:
        weights = {name: each.detach() for name, each in model.named_parameters()}
        gradients, losses = vmap(grad_and_value(loss_of_one), in_dims=(None, 0, 0))(weights, x, y)
        norms = torch.cat([each.flatten(1) for each in gradients.values()], 1).norm(dim=1)
        for name, each in model.named_parameters():
            clipped = torch.einsum("b,b...->...", (1 / norms).clamp(max=1), gradients[name])
            each.grad = (clipped + 0.1 * torch.randn_like(each)) / len(x)
        optimizer.step()
        updates += 1
    print(losses.mean().item())

print(json.dumps({"train": {"batch_size": [16] * updates}}))
