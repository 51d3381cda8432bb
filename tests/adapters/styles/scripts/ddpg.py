"""A deterministic policy gradient that detaches where others use `no_grad`, with a delayed actor."""

import copy
import json

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1), nn.Tanh())
critic = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
actor_target, critic_target = copy.deepcopy(actor), copy.deepcopy(critic)
optimizer_a, optimizer_c = (torch.optim.Adam(each.parameters(), 5e-3) for each in (actor, critic))
buffer, losses, state = [], [], torch.randn(3)
for step in range(60):
    action = actor(state).detach() + 0.1 * torch.randn(1)
    following = torch.randn(3)
    buffer.append(torch.cat([state, action, -((action - state[0].tanh()) ** 2), following]))
    state = following
    if step < 16:
        continue
    states, actions, rewards, nexts = torch.stack(buffer)[torch.randint(step, (12,))].split([3, 1, 1, 3], 1)
    target = rewards + 0.5 * critic_target(torch.cat([nexts, actor_target(nexts)], 1)).detach()
    loss = F.mse_loss(critic(torch.cat([states, actions], 1)), target)
    optimizer_c.zero_grad()
    loss.backward()
    optimizer_c.step()
    losses.append(loss.item())
    if step % 2:
        loss = -critic(torch.cat([states, actor(states)], 1)).mean()
        optimizer_a.zero_grad()
        loss.backward()
        optimizer_a.step()
        losses[-1] += loss.item()

print(json.dumps({"train": {"loss": losses, "batch_size": [12] * 44}, "inference": 60}))
