"""A GAN with no loader, whose discriminator takes three updates for each of the generator's."""

import json

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
judge = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer_d, optimizer_g = (torch.optim.Adam(each.parameters(), 2e-3) for each in (judge, generator))


def verdict(points, label):
    return F.binary_cross_entropy_with_logits(judge(points), torch.full((len(points), 1), label))


losses = []
for _ in range(12):
    for _ in range(3):
        optimizer_d.zero_grad()
        real_loss = verdict(torch.randn(32, 1) + 2, 1.0)
        with torch.no_grad():
            fake = generator(torch.randn(32, 3))
        loss = real_loss + verdict(fake, 0.0)
        loss.backward()
        optimizer_d.step()
        losses.append(loss.item())
    optimizer_g.zero_grad()
    loss = verdict(generator(torch.randn(32, 3)), 1.0)
    loss.backward()
    optimizer_g.step()
    losses[-1] += loss.item()

print(json.dumps({"train": {"loss": losses, "batch_size": [32] * 36}}))
