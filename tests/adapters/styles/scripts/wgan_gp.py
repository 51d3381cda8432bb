"""A Wasserstein GAN with a gradient penalty, whose generator learns on every third batch."""

import json

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
N_CRITIC = 3
loader = DataLoader(torch.randn(320, 2) * 0.3 + 2, 16, shuffle=True)
generator = nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(0.2), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
optimizer_g = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.5, 0.9))
optimizer_c = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.9))
fixed_noise = torch.randn(10, 4)


def penalty(real, fake):
    mixed = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    scores = critic(mixed)
    (slopes,) = torch.autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
    return ((slopes.norm(dim=1) - 1) ** 2).mean()


losses = []
for _ in range(3):
    for index, real in enumerate(loader):
        optimizer_c.zero_grad()
        noise = torch.randn(len(real), 4)
        fake = generator(noise).detach()
        loss_c = critic(fake).mean() - critic(real).mean() + 10 * penalty(real, fake)
        loss_c.backward()
        optimizer_c.step()
        losses.append(loss_c.item())
        if index % N_CRITIC == 0:
            optimizer_g.zero_grad()
            loss_g = -critic(generator(noise)).mean()
            loss_g.backward()
            optimizer_g.step()
            losses[-1] += loss_g.item()
    with torch.no_grad():
        print(generator(fixed_noise).mean(0))

print(json.dumps({"train": {"loss": losses, "batch_size": [16] * 60}, "inference": 3}))
