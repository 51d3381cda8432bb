"""Deep Q-learning: it acts without `no_grad`, learns from a replay buffer, and keeps a target network."""

import json
import random

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
random.seed(0)


class QNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 24), nn.ReLU(), nn.Linear(24, 2))

    def forward(self, x):
        return self.layers(x)


q_network, target_network = QNetwork(), QNetwork()
target_network.load_state_dict(q_network.state_dict())
optimizer = torch.optim.Adam(q_network.parameters(), 1e-2)
buffer, losses, acted = [], [], 0
state = torch.randn(3)
for step in range(160):
    if random.random() < max(0.1, 1 - step / 50):
        action = random.randrange(2)
    else:
        action = q_network(state[None]).argmax().item()
        acted += 1
    following, reward = torch.randn(3), float(action == (state[0] > 0))
    buffer.append((state, torch.tensor([action]), torch.tensor(reward), following))
    state = following
    if step >= 32 and step % 2 == 0:
        states, actions, rewards, followings = map(torch.stack, zip(*random.sample(buffer, 16), strict=True))
        with torch.no_grad():
            target = rewards + 0.5 * target_network(followings).max(1).values
        loss = F.mse_loss(q_network(states).gather(1, actions).squeeze(1), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if step % 20 == 0:
        for old, new in zip(target_network.parameters(), q_network.parameters(), strict=True):
            old.data.copy_(new.data)

print(json.dumps({"train": {"loss": losses, "batch_size": [16] * 64}, "inference": acted}))
