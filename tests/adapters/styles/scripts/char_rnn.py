"""A recurrent cell that is called once a letter, on one name at a time, and updated by hand."""

import json

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_hidden, self.to_output = nn.Linear(4 + 8, 8), nn.Linear(8, 2)

    def forward(self, letter, hidden):
        hidden = self.to_hidden(torch.cat([letter, hidden], 1)).tanh()
        return self.to_output(hidden).log_softmax(1), hidden


cell, criterion, losses = Cell(), nn.NLLLoss(), []
for step in range(40):
    name = torch.randint(4, (3 + step % 3,))
    hidden = torch.zeros(1, 8)
    cell.zero_grad()
    for letter in F.one_hot(name, 4).float():
        output, hidden = cell(letter[None], hidden)
    loss = criterion(output, name[-1:] % 2)
    loss.backward()
    for each in cell.parameters():
        each.data.add_(each.grad, alpha=-0.2)
    losses.append(loss.item())

print(json.dumps({"train": {"loss": losses, "batch_size": [1] * 40}}))
