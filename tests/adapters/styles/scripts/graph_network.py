"""A graph network on one whole sparse graph, which is evaluated after every update."""

import json

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
NODES = 90
labels = torch.arange(NODES) % 3
edges = (torch.rand(NODES, NODES) < 0.01 + 0.1 * (labels == labels[:, None])).float() + torch.eye(NODES)
adjacency = (edges / edges.sum(1, keepdim=True)).to_sparse()
features = F.one_hot(labels, 8) + 0.5 * torch.randn(NODES, 8)
known, held_out = torch.arange(45), torch.arange(45, NODES)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 12), nn.Linear(12, 3)

    def forward(self, x, adjacency):
        x = F.dropout(F.relu(adjacency @ self.first(x)), 0.2, self.training)
        return F.log_softmax(adjacency @ self.second(x), 1)


model = GCN()
optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=5e-4)
train, evaluated = [], []
for _ in range(30):
    model.train()
    optimizer.zero_grad()
    loss = F.nll_loss(model(features, adjacency)[known], labels[known])
    loss.backward()
    optimizer.step()
    train.append(loss.item())
    model.eval()
    evaluated.append(F.nll_loss(model(features, adjacency)[held_out], labels[held_out]).item())

print(json.dumps({"train": {"loss": train, "batch_size": [NODES] * 30}, "eval": {"loss": evaluated}}))
