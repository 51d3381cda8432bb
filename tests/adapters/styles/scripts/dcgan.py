"""A GAN as most tutorials have it: two backward passes for the discriminator, and a look at fixed noise."""

import json

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(168, 2) * 0.3 + 1, torch.zeros(168)), 16, shuffle=True)
generator = nn.Sequential(nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
judge = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1), nn.Sigmoid())
optimizer_d, optimizer_g = (torch.optim.Adam(each.parameters(), 2e-3) for each in (judge, generator))
criterion, fixed_noise = nn.BCELoss(), torch.randn(64, 4)


def learn(points, label):
    loss = criterion(judge(points).view(-1), torch.full((len(points),), label))
    loss.backward()
    return loss.item()


losses, sizes, looks = [], [], 0
for _ in range(3):
    for real, _ in loader:
        judge.zero_grad()
        total = learn(real, 1.0)
        fake = generator(torch.randn(len(real), 4))
        total += learn(fake.detach(), 0.0)
        optimizer_d.step()
        generator.zero_grad()
        total += learn(fake, 1.0)
        optimizer_g.step()
        losses.append(total)
        sizes.append(len(real))
        if len(losses) % 8 == 0:
            with torch.no_grad():
                print(generator(fixed_noise).mean(0))
            looks += 1

print(json.dumps({"train": {"loss": losses, "batch_size": sizes}, "inference": looks}))
