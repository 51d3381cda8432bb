"""REINFORCE: the graph of a whole episode is kept, and back-propagated once."""

import json

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 2), nn.Softmax(-1))
optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
losses = []
for episode in range(30):
    log_probs, rewards = [], []
    for _ in range(8 + episode % 5):
        state = torch.randn(1, 3)
        choice = torch.distributions.Categorical(policy(state))
        action = choice.sample()
        log_probs.append(choice.log_prob(action))
        rewards.append(float(action.item() == (state[0, 0] > 0)))
    loss = -(torch.cat(log_probs) * (torch.tensor(rewards) - 0.5)).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(json.dumps({"train": {"loss": losses}}))
