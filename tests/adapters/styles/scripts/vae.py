"""A variational autoencoder whose loss is a function of several terms, and whose decoder is sampled."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(16, 12), nn.Linear(12, 4)
        self.fc3, self.fc4 = nn.Linear(2, 12), nn.Linear(12, 16)

    def decode(self, z):
        return self.fc4(F.relu(self.fc3(z))).sigmoid()

    def forward(self, x):
        mean, log_var = self.fc2(F.relu(self.fc1(x))).chunk(2, 1)
        return self.decode(mean + torch.randn_like(mean) * (log_var / 2).exp()), mean, log_var


def terms(x, rebuilt, mean, log_var):
    divergence = (mean**2 + log_var.exp() - 1 - log_var).sum() / 2
    return F.binary_cross_entropy(rebuilt, x, reduction="sum"), divergence


labels = torch.randint(2, (200,))
images = (torch.rand(2, 16) > 0.5).float()[labels]
loader = DataLoader(TensorDataset(images[:160], labels[:160]), 16, shuffle=True)
held_out = DataLoader(TensorDataset(images[160:], labels[160:]), 20)
model = VAE()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
train = []
for _ in range(3):
    model.train()
    for x, _ in loader:
        optimizer.zero_grad()
        loss = sum(terms(x, *model(x)))
        loss.backward()
        optimizer.step()
        train.append(loss.item())
    model.eval()
    with torch.no_grad():
        print(sum(sum(terms(x, *model(x))).item() for x, _ in held_out) / 40)
        model.decode(torch.randn(7, 2))

print(json.dumps({"train": {"loss": train, "batch_size": [16] * 30}, "inference": 9}))
