"""The small transformer that the benchmarks train: 3.3 M parameters in 51 tensors."""

from torch import nn

BATCH, WIDTH, WORDS = 4, 256, 256


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(4))
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))).flatten(0, 1)
