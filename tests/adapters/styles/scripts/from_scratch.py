"""Logistic regression on bare tensors, with no module and no optimizer."""

import json

import torch
import torch.nn.functional as F

torch.manual_seed(0)
features = torch.randn(200, 5)
labels = features[:, :3].argmax(1)
weights, bias = (0.1 * torch.randn(5, 3)).requires_grad_(), torch.zeros(3, requires_grad=True)
train, evaluated = [], []
for step in range(1, 41):
    rows = torch.randint(160, (32,))
    loss = F.cross_entropy(features[rows] @ weights + bias, labels[rows])
    weights.grad = bias.grad = None
    loss.backward()
    with torch.no_grad():
        weights -= 0.5 * weights.grad
        bias -= 0.5 * bias.grad
        if step % 10 == 0:
            evaluated.append(F.cross_entropy(features[160:] @ weights + bias, labels[160:]).item())
    train.append(loss.item())

print(json.dumps({"train": {"loss": train}, "eval": {"loss": evaluated}}))
