"""Soft actor-critic: twin critics with targets, an actor and a temperature, and three optimizers."""

import copy
import json

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(4, 16), nn.Linear(16, 1)

    def forward(self, state, action):
        return self.out(F.relu(self.hidden(torch.cat([state, action], 1))))


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(3, 16), nn.Linear(16, 2)

    def forward(self, state):
        mean, log_std = self.out(F.relu(self.hidden(state))).chunk(2, 1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-3, 1).exp())
        action = (raw := normal.rsample()).tanh()
        return action, normal.log_prob(raw) - torch.log(1 - action**2 + 1e-6)


actor, q1, q2 = Actor(), Critic(), Critic()
q1_target, q2_target = copy.deepcopy(q1), copy.deepcopy(q2)
log_alpha = torch.zeros(1, requires_grad=True)
q_optimizer = torch.optim.Adam([*q1.parameters(), *q2.parameters()], 5e-3)
actor_optimizer = torch.optim.Adam(actor.parameters(), 5e-3)
alpha_optimizer = torch.optim.Adam([log_alpha], 5e-3)


def learn(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


buffer, losses, state = [], [], torch.randn(1, 3)
for step in range(60):
    with torch.no_grad():
        action, _ = actor(state)
    following = torch.randn(1, 3)
    buffer.append(torch.cat([state, action, -((action - state[:, :1].tanh()) ** 2), following], 1))
    state = following
    if step < 16:
        continue
    states, actions, rewards, followings = torch.cat(buffer)[torch.randint(step, (12,))].split(
        [3, 1, 1, 3], 1
    )
    alpha = log_alpha.exp().item()
    with torch.no_grad():
        planned, log_prob = actor(followings)
        future = torch.min(q1_target(followings, planned), q2_target(followings, planned))
        target = rewards + 0.5 * (future - alpha * log_prob)
    total = learn(q_optimizer, sum(F.mse_loss(q(states, actions), target) for q in (q1, q2)))
    chosen, log_prob = actor(states)
    total += learn(
        actor_optimizer, (alpha * log_prob - torch.min(q1(states, chosen), q2(states, chosen))).mean()
    )
    with torch.no_grad():
        _, log_prob = actor(states)
    total += learn(alpha_optimizer, (-log_alpha.exp() * (log_prob - 1)).mean())
    losses.append(total)
    for q, q_target in ((q1, q1_target), (q2, q2_target)):
        for new, old in zip(q.parameters(), q_target.parameters(), strict=True):
            old.data.lerp_(new.data, 0.05)

print(json.dumps({"train": {"loss": losses, "batch_size": [12] * 44}, "inference": 60}))
