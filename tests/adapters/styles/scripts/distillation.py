"""A teacher is trained and frozen, and then teaches a student."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(240, 6)
labels = features[:, :3].argmax(1)
loader = DataLoader(TensorDataset(features[:192], labels[:192]), 16, shuffle=True)
held_out = DataLoader(TensorDataset(features[192:], labels[192:]), 24)
losses = []


def mlp(width):
    return nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 3))


def fit(model, loss_of):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    model.train()
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())


@torch.no_grad()
def accuracy(model):
    model.eval()
    return sum((model(x).argmax(1) == y).sum().item() for x, y in held_out) / 48


def distilled(x, y):
    with torch.no_grad():
        soft = F.softmax(teacher(x) / 2, 1)
    logits = student(x)
    return 4 * F.kl_div(F.log_softmax(logits / 2, 1), soft, reduction="batchmean") + criterion(logits, y)


criterion = nn.CrossEntropyLoss()
teacher, student = mlp(32), mlp(8)
fit(teacher, lambda x, y: criterion(teacher(x), y))
print(accuracy(teacher))
fit(student, distilled)
print(accuracy(student))
print(json.dumps({"train": {"loss": losses, "batch_size": [16] * 48}, "eval": {"batch_size": [24] * 4}}))
