"""Policy optimisation of a language model: it samples, scores against a frozen copy, and then learns."""

import copy
import json

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Embedding(8, 12), nn.Linear(12, 8))
reference = copy.deepcopy(policy).eval().requires_grad_(False)
optimizer = torch.optim.AdamW(policy.parameters(), 2e-2)


def log_probs(model, ids):
    return model(ids[:, :-1]).log_softmax(2).gather(2, ids[:, 1:, None]).sum((1, 2))


losses = []
for _ in range(20):
    ids = torch.zeros(8, 1, dtype=torch.long)
    with torch.no_grad():
        for _ in range(3):
            ids = torch.cat([ids, policy(ids)[:, -1].softmax(1).multinomial(1)], 1)
        before = log_probs(reference, ids)
    rewards, now = (ids % 2).sum(1).float(), log_probs(policy, ids)
    loss = -(now * (rewards - rewards.mean())).mean() + 0.05 * ((now - before) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(json.dumps({"train": {"loss": losses, "batch_size": [8] * 20}, "inference": 60}))
