"""Style transfer: the network is frozen, and it is the image that is optimised."""

import json

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
layers = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 8, 3), nn.ReLU()).eval()
layers.requires_grad_(False)


def features(x):
    found = []
    for layer in layers:
        x = layer(x)
        found += [x] if isinstance(layer, nn.ReLU) else []
    return found


def gram(x):
    rows = x.flatten(2)[0]
    return rows @ rows.T / rows.shape[1]


content, style = torch.rand(1, 3, 12, 12), torch.rand(1, 3, 12, 12) ** 4
wanted, grams = features(content)[-1], [gram(each) for each in features(style)]
image = content.clone().requires_grad_()
optimizer = torch.optim.Adam([image], 0.02)
losses = []
for _ in range(40):
    found = features(image)
    loss = F.mse_loss(found[-1], wanted)
    loss = loss + 100 * sum(F.mse_loss(gram(a), b) for a, b in zip(found, grams, strict=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(json.dumps({"train": {"loss": losses, "batch_size": [1] * 40}, "inference": 2}))
