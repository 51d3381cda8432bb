"""Federated averaging. Each client keeps its model and optimizer, and some take a single step a round."""

import copy
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def dataset(size):
    x = torch.randn(size, 5)
    return TensorDataset(x, (x[:, 0] > x[:, 1]).long())


class Client:
    def __init__(self, size):
        self.loader, self.model = DataLoader(dataset(size), 16, shuffle=True), copy.deepcopy(server)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.2)

    def update(self):
        self.model.load_state_dict(server.state_dict())
        for x, y in self.loader:
            self.optimizer.zero_grad()
            loss = F.cross_entropy(self.model(x), y)
            loss.backward()
            self.optimizer.step()
            train.append(loss.item())
        return self.model.state_dict()


server = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 2))
clients, held_out = [Client(size) for size in (16, 48, 16, 32)], DataLoader(dataset(64), 32)
train, evaluated = [], []
for _ in range(6):
    states = [client.update() for client in clients]
    server.load_state_dict({key: torch.stack([each[key] for each in states]).mean(0) for key in states[0]})
    with torch.no_grad():
        evaluated += [F.cross_entropy(server(x), y).item() for x, y in held_out]

print(json.dumps({"train": {"loss": train, "batch_size": [16] * 42}, "eval": {"loss": evaluated}}))
