"""A recurrent language model with time as the first axis, a carried state, and updates by hand."""

import json

import torch
from torch import nn

torch.manual_seed(0)
WORDS, BPTT = 11, 7


def batchify(length, columns):
    return (torch.arange(length) * 3 % WORDS).view(columns, -1).t().contiguous()


def pieces(source):
    for at in range(0, len(source) - 1, BPTT):
        length = min(BPTT, len(source) - 1 - at)
        yield source[at : at + length], source[at + 1 : at + 1 + length].flatten()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.rnn, self.decoder = nn.Embedding(WORDS, 8), nn.LSTM(8, 12), nn.Linear(12, WORDS)

    def forward(self, words, hidden):
        output, hidden = self.rnn(self.encoder(words), hidden)
        return self.decoder(output).flatten(0, 1).log_softmax(1), hidden


train_data, val_data = batchify(400, 5), batchify(60, 3)
model, criterion = Model(), nn.NLLLoss()
train, evaluated = [], []
for _ in range(3):
    model.train()
    hidden = None
    for words, targets in pieces(train_data):
        model.zero_grad()
        output, hidden = model(words, hidden and tuple(each.detach() for each in hidden))
        loss = criterion(output, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for each in model.parameters():
            each.data.add_(each.grad, alpha=-2.0)
        train.append(loss.item())
    model.eval()
    hidden = None
    with torch.no_grad():
        for words, targets in pieces(val_data):
            output, hidden = model(words, hidden)
            evaluated.append(criterion(output, targets).item())
    torch.save(model.state_dict(), "model.pt")

truth = {
    "train": {"loss": train, "batch_size": [5] * 36},
    "eval": {"loss": evaluated, "batch_size": [3] * 9},
}
print(json.dumps(truth))
