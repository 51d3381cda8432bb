"""A sweep over learning rates, with three folds each: six models, and no loader."""

import json

import torch
from torch import nn

torch.manual_seed(0)
features = torch.randn(96, 4)
targets = features @ torch.randn(4, 1) + 0.1 * torch.randn(96, 1)
train, evaluated = [], []


def score(rate, held_out):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer, criterion = torch.optim.SGD(model.parameters(), rate), nn.MSELoss()
    x, y = features[~held_out], targets[~held_out]
    for _ in range(4):
        for rows in torch.randperm(len(x)).split(16):
            loss = criterion(model(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            train.append(loss.item())
        with torch.no_grad():
            evaluated.append(criterion(model(features[held_out]), targets[held_out]).item())
    return evaluated[-1]


for rate in (0.1, 0.02):
    print(rate, sum(score(rate, torch.arange(96) % 3 == fold) for fold in range(3)) / 3)

truth = {
    "train": {"loss": train, "batch_size": [16] * 96},
    "eval": {"loss": evaluated, "batch_size": [32] * 24},
}
print(json.dumps(truth))
