"""An encoder and a decoder with an optimizer each. The decoder is called once a word, and by `.forward`."""

import json

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
WORDS, LENGTH = 6, 3


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(WORDS, 8), nn.GRU(8, 16, batch_first=True)

    def forward(self, words):
        return self.gru(self.embed(words))[1][0]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(WORDS, 8), nn.GRUCell(8, 16), nn.Linear(16, WORDS)

    def forward(self, word, hidden):
        hidden = self.cell(self.embed(word), hidden)
        return self.out(hidden), hidden


def loss_of(source, target):
    hidden, word, loss = encoder.forward(source), torch.zeros(len(source), dtype=torch.long), 0
    for at in range(LENGTH):
        logits, hidden = decoder.forward(word, hidden)
        loss, word = loss + criterion(logits, target[:, at]), target[:, at]
    return loss


sentences = torch.randint(1, WORDS, (200, LENGTH))
loader = DataLoader(TensorDataset(sentences[:160], sentences[:160].flip(1)), 16, shuffle=True)
held_out = DataLoader(TensorDataset(sentences[160:], sentences[160:].flip(1)), 20)
encoder, decoder, criterion = Encoder(), Decoder(), nn.CrossEntropyLoss()
optimizers = [torch.optim.Adam(each.parameters(), 2e-2) for each in (encoder, decoder)]
train, evaluated = [], []
for _ in range(3):
    for source, target in loader:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = loss_of(source, target)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        train.append(loss.item())
    with torch.no_grad():
        evaluated += [loss_of(source, target).item() for source, target in held_out]

truth = {
    "train": {"loss": train, "batch_size": [16] * 30},
    "eval": {"loss": evaluated, "batch_size": [20] * 6},
}
print(json.dumps(truth))
