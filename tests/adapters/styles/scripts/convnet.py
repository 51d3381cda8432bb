"""The first classifier that everybody writes: functional losses, a `test` function and a scheduler."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
labels = torch.randint(4, (420,))
images = torch.randn(4, 1, 8, 8)[labels] + 1.5 * torch.randn(420, 1, 8, 8)
train_loader = DataLoader(TensorDataset(images[:330], labels[:330]), 32, shuffle=True)
test_loader = DataLoader(TensorDataset(images[330:], labels[330:]), 40)
truth = {mode: {"loss": [], "batch_size": []} for mode in ("train", "eval")}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.drop, self.fc = nn.Conv2d(1, 6, 3), nn.Dropout(0.1), nn.Linear(54, 4)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv(x)), 2)
        return F.log_softmax(self.fc(self.drop(x.flatten(1))), dim=1)


def train(model, optimizer):
    model.train()
    for data, target in train_loader:
        optimizer.zero_grad()
        loss = F.nll_loss(model(data), target)
        loss.backward()
        optimizer.step()
        truth["train"]["loss"].append(loss.item())
        truth["train"]["batch_size"].append(len(data))


def test(model):
    model.eval()
    with torch.no_grad():
        for data, target in test_loader:
            total = F.nll_loss(model(data), target, reduction="sum").item()
            truth["eval"]["loss"].append(total / len(data))
            truth["eval"]["batch_size"].append(len(data))


def main():
    model = Net()
    optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.7)
    for _ in range(4):
        train(model, optimizer)
        test(model)
        scheduler.step()
    torch.save(model.state_dict(), "net.pt")


main()
print(json.dumps(truth))
