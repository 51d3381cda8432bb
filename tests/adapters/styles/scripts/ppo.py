"""PPO in one file: rollouts under `no_grad`, then epochs of minibatches. The agent has no `forward`."""

import json

import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
ENVS, HORIZON, MINIBATCH = 4, 8, 16


def env_step(state, action):
    reward = (action == (state[:, 0] > 0)).float()
    return torch.randn(ENVS, 3), reward


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))
        self.critic = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))

    def act(self, state, action=None):
        choice = Categorical(logits=self.actor(state))
        action = choice.sample() if action is None else action
        return action, choice.log_prob(action), choice.entropy(), self.critic(state).squeeze(1)


agent = Agent()
optimizer = torch.optim.Adam(agent.parameters(), 1e-2, eps=1e-5)
state, losses, acted = torch.randn(ENVS, 3), [], 0
for _ in range(8):
    rollout = []
    for _ in range(HORIZON):
        with torch.no_grad():
            action, log_prob, _, value = agent.act(state)
        acted += 1
        following, reward = env_step(state, action)
        rollout.append((state, action, log_prob, value, reward))
        state = following
    states, actions, log_probs, values, returns = map(torch.cat, zip(*rollout, strict=True))
    advantages = returns - values
    for _ in range(3):
        for rows in torch.randperm(ENVS * HORIZON).split(MINIBATCH):
            _, log_prob, entropy, value = agent.act(states[rows], actions[rows])
            ratio = (log_prob - log_probs[rows]).exp()
            gain = torch.min(advantages[rows] * ratio, advantages[rows] * ratio.clamp(0.8, 1.2)).mean()
            loss = -gain - 0.01 * entropy.mean() + 0.5 * ((value - returns[rows]) ** 2).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())

print(json.dumps({"train": {"loss": losses, "batch_size": [MINIBATCH] * 48}, "inference": acted}))
