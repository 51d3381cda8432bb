"""A character-level GPT: `get_batch`, a model that returns its loss, accumulation, and sampling."""

import json
import math

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
BLOCK, BATCH, WIDTH, ACCUMULATE, ITERATIONS = 8, 4, 16, 2, 40
text = "the quick brown fox jumps over the lazy dog. " * 60
alphabet = sorted(set(text))
ids = torch.tensor([alphabet.index(each) for each in text])
splits = {"train": ids[:2000], "val": ids[2000:]}


def get_batch(split):
    starts = torch.randint(len(splits[split]) - BLOCK - 1, (BATCH,))
    rows = torch.stack([splits[split][at : at + BLOCK + 1] for at in starts])
    return rows[:, :-1], rows[:, 1:]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(len(alphabet), WIDTH), nn.Embedding(BLOCK, WIDTH)
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(WIDTH, len(alphabet))

    def forward(self, idx, targets=None):
        x = self.drop(self.tokens(idx) + self.places(torch.arange(idx.size(1))))
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        logits = self.head(x)
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def generate(self, idx, count):
        for _ in range(count):
            logits, _ = self(idx[:, -BLOCK:])
            idx = torch.cat([idx, torch.multinomial(logits[:, -1].softmax(-1), 1)], 1)
        return idx


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = [model(*get_batch(split))[1].item() for split in splits for _ in range(3)]
    model.train()
    return losses


model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
train, evaluated, rates = [], [], []
x, y = get_batch("train")
for iteration in range(ITERATIONS + 1):
    if iteration % 20 == 0:
        evaluated += estimate_loss()
    if iteration == ITERATIONS:
        break
    rates.append(2e-2 * min((iteration + 1) / 5, 0.55 + 0.45 * math.cos(math.pi * iteration / ITERATIONS)))
    for group in optimizer.param_groups:
        group["lr"] = rates[-1]
    total = 0.0
    for _ in range(ACCUMULATE):
        loss = model(x, y)[1] / ACCUMULATE
        x, y = get_batch("train")
        loss.backward()
        total += loss.item()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    train.append(total)

model.eval()
sample = model.generate(torch.zeros(1, 1, dtype=torch.long), 12)
print("".join(alphabet[each] for each in sample[0]))
truth = {
    "train": {"loss": train, "learning_rate": rates, "batch_size": [8] * 40, "tokens": [64] * 40},
    "eval": {"loss": evaluated, "batch_size": [4] * 18},
    "predict": {"batch_size": [1] * 12},
}
print(json.dumps(truth))
