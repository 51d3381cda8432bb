"""Inference only: an ensemble of three scores a file in chunks."""

import json

import torch
from torch import nn

torch.manual_seed(0)
ensemble = [nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)).eval() for _ in range(3)]
scores, sizes = [], []
with torch.inference_mode():
    for chunk in torch.randn(200, 6).split(32):
        scores.append(torch.stack([model(chunk).softmax(1) for model in ensemble]).mean(0))
        sizes.append(len(chunk))

print(torch.cat(scores).mean(0).tolist())
print(json.dumps({"predict": {"batch_size": sizes}}))
