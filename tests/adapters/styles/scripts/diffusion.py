"""A diffusion model on an endless loader, with an averaged copy that is validated and sampled from."""

import copy
import json

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

torch.manual_seed(0)
LEVELS = 6
kept = torch.linspace(0.95, 0.05, LEVELS)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = nn.Embedding(LEVELS, 4)
        self.layers = nn.Sequential(nn.Linear(6, 24), nn.SiLU(), nn.Linear(24, 2))

    def forward(self, x, level):
        return self.layers(torch.cat([x, self.level(level)], 1))


def denoising_loss(network, clean):
    level, noise = torch.randint(LEVELS, (len(clean),)), torch.randn_like(clean)
    share = kept[level, None]
    return mse_loss(network(share.sqrt() * clean + (1 - share).sqrt() * noise, level), noise)


def forever(loader):
    while True:
        yield from loader


points = torch.randn(224, 2) * 0.1 + 1
batches, held_out = forever(DataLoader(points[:160], 32, shuffle=True)), DataLoader(points[160:], 32)
model = Denoiser()
ema = copy.deepcopy(model).requires_grad_(False).eval()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
train, evaluated = [], []
for step in range(1, 49):
    loss = denoising_loss(model, next(batches))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for old, new in zip(ema.parameters(), model.parameters(), strict=True):
            old.lerp_(new, 0.2)
    train.append(loss.item())
    if step % 16 == 0:
        with torch.no_grad():
            evaluated += [denoising_loss(ema, clean).item() for clean in held_out]

with torch.no_grad():
    x = torch.randn(5, 2)
    for level in reversed(range(LEVELS)):
        x = x - (1 - kept[level]).sqrt() * ema(x, torch.full((5,), level)) / LEVELS

truth = {
    "train": {"loss": train, "batch_size": [32] * 48},
    "eval": {"loss": evaluated},
    "predict": {"batch_size": [5] * LEVELS},
}
print(json.dumps(truth))
