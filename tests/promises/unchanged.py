"""A user's PyTorch script that ends badly: it meets a NaN and raises, or with an argument, hangs."""

import sys
import time

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU(), torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(8):
    batch = torch.randn(5, 4)
    if step == 6 and sys.argv[1:]:
        time.sleep(600)
    if step == 6:
        batch[0, 0] = float("nan")
    loss = torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
raise ValueError("the loss is not a number")
