"""On-policy learning that takes several updates of the policy, and then several of the value function."""

import json

import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))
value = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer_p, optimizer_v = (torch.optim.Adam(each.parameters(), 1e-2) for each in (policy, value))
total = 0.0


def learn(optimizer, loss):
    global total
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total += loss.item()


for _ in range(4):
    states, actions, values = torch.randn(20, 3), [], []
    for state in states:
        with torch.no_grad():
            actions.append(Categorical(logits=policy(state)).sample())
            values.append(value(state)[0])
    actions = torch.stack(actions)
    rewards = (actions == (states[:, 0] > 0)).float()
    for _ in range(4):
        log_probs = Categorical(logits=policy(states)).log_prob(actions)
        learn(optimizer_p, -(log_probs * (rewards - torch.stack(values))).mean())
    for _ in range(4):
        learn(optimizer_v, ((value(states)[:, 0] - rewards) ** 2).mean())

print(json.dumps({"train": {"batch_size": [20] * 32}, "inference": 80}))
