"""Sharpness-aware minimisation: an optimizer that wraps another, and whose `step` is never called."""

import json

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class SAM(torch.optim.Optimizer):
    def __init__(self, parameters, base, rho=0.05, **options):
        super().__init__(parameters, {"rho": rho, **options})
        self.base = base(self.param_groups, **options)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def climb(self):
        (group,) = self.param_groups
        norm = torch.stack([each.grad.norm() for each in group["params"]]).norm()
        for each in group["params"]:
            self.state[each]["before"] = each.data.clone()
            each.add_(each.grad * group["rho"] / (norm + 1e-12))
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for each in self.param_groups[0]["params"]:
            each.data = self.state[each]["before"]
        self.base.step()
        self.zero_grad()


features = torch.randn(200, 6)
labels = (features[:, 0] + features[:, 1] > 0).long()
loader = DataLoader(TensorDataset(features[:160], labels[:160]), 16, shuffle=True)
held_out = DataLoader(TensorDataset(features[160:], labels[160:]), 20)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = SAM(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
criterion = nn.CrossEntropyLoss(reduction="none")
train, evaluated = [], []
for _ in range(3):
    model.train()
    for x, y in loader:
        first = criterion(model(x), y).mean()
        first.backward()
        optimizer.climb()
        second = criterion(model(x), y).mean()
        second.backward()
        optimizer.descend()
        train.append(first.item() + second.item())
    model.eval()
    with torch.no_grad():
        evaluated += [criterion(model(x), y).mean().item() for x, y in held_out]

print(json.dumps({"train": {"loss": train, "batch_size": [16] * 30}, "eval": {"loss": evaluated}}))
