"""One loop for both phases, under `set_grad_enabled`, after a trial call and a look at a batch."""

import copy
import json

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(200, 6)
labels = (features[:, 0] > 0).long()
loaders = {
    "train": DataLoader(TensorDataset(features[:150], labels[:150]), 16, shuffle=True),
    "eval": DataLoader(TensorDataset(features[150:], labels[150:]), 16),
}
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU()).requires_grad_(False).append(nn.Linear(16, 2))
print(model(torch.zeros(2, 6)).shape)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9)
print(next(iter(loaders["train"]))[0].shape)
truth = {phase: {"loss": [], "batch_size": []} for phase in loaders}
for _ in range(3):
    for phase, loader in loaders.items():
        model.train(phase == "train")
        for x, y in loader:
            optimizer.zero_grad()
            with torch.set_grad_enabled(phase == "train"):
                loss = criterion(model(x), y)
                if phase == "train":
                    loss.backward()
                    optimizer.step()
            truth[phase]["loss"].append(loss.item())
            truth[phase]["batch_size"].append(len(x))
    best = copy.deepcopy(model.state_dict())

print(json.dumps({**truth, "predict": {"batch_size": [2]}}))
