"""Small models and loops for the tests."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PARAMETERS = ["Net_fc1.bias", "Net_fc1.weight", "Net_fc2.bias", "Net_fc2.weight"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(4, 8)
        self.relu = nn.ReLU(inplace=True)
        self.fc2 = nn.Linear(8, 3)

    def forward(self, x):
        return self.fc2(self.relu(self.fc1(x)))


def data(size=8):
    generator = torch.Generator().manual_seed(size)
    return torch.randn(size, 4, generator=generator), torch.randint(3, (size,), generator=generator)


def loader(batches, size=8, **options):
    return DataLoader(TensorDataset(*data(batches * size)), batch_size=size, **options)


def setup(optimizer=torch.optim.SGD, **options):
    torch.manual_seed(0)
    model = Net()
    return model, optimizer(model.parameters(), **{"lr": 0.1, **options}), nn.CrossEntropyLoss()


def train(model, optimizer, criterion, batches):
    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def evaluate(model, criterion, batches):
    model.eval()
    with torch.no_grad():
        losses = [criterion(model(x), y).item() for x, y in batches]
    model.train()
    return losses


def gradient_norm(model):
    return torch.cat([each.grad.flatten() for each in model.parameters()]).double().norm().item()
