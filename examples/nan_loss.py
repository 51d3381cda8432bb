"""A PyTorch script with a bug: one blank sample makes `Normalize` divide zero by zero."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Normalize(nn.Module):
    def forward(self, rows):
        return rows / rows.norm(dim=1, keepdim=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalize = Normalize()
        self.hidden = nn.Linear(20, 64)
        self.head = nn.Linear(64, 2)

    def forward(self, rows):
        return self.head(self.hidden(self.normalize(rows)).relu())


torch.manual_seed(0)
inputs = torch.randn(12_800, 20)
inputs[9_650] = 0
labels = (inputs[:, 0] > inputs[:, 1]).long()

model, criterion = Net(), nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for rows, targets in DataLoader(TensorDataset(inputs, labels), batch_size=32):
    optimizer.zero_grad()
    criterion(model(rows), targets).backward()
    optimizer.step()
