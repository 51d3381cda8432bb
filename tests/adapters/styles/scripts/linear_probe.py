"""Contrastive pretraining on two views, features cached for the whole set, and then a linear probe."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
points = torch.randn(160, 6)
labels = (points[:, 0] > 0).long()
loader = DataLoader(TensorDataset(points, labels), 16, shuffle=True)
backbone, head = nn.Sequential(nn.Linear(6, 16), nn.ReLU()), nn.Linear(16, 8)
optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], 1e-2)
train, evaluated = [], []


def learn(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    train.append(loss.item())


for _ in range(2):
    for x, _ in loader:
        a, b = (F.normalize(head(backbone(x + 0.1 * torch.randn_like(x)))) for _ in range(2))
        learn(F.cross_entropy(a @ b.T / 0.2, torch.arange(len(x))))

backbone.eval()
with torch.no_grad():
    features = torch.cat([backbone(x) for x in points.split(40)])
probe = nn.Linear(16, 2)
optimizer = torch.optim.SGD(probe.parameters(), 0.3)
for _ in range(10):
    learn(F.cross_entropy(probe(features), labels))

probe = nn.Linear(16, 2)
optimizer = torch.optim.SGD(probe.parameters(), 0.3)
for rows in torch.arange(160).split(16):
    with torch.no_grad():
        found = backbone(points[rows])
    learn(F.cross_entropy(probe(found), labels[rows]))

print(
    json.dumps({"train": {"loss": train, "batch_size": [16] * 20 + [160] * 10 + [16] * 10}, "inference": 4})
)
