"""The programs that are recorded: GPT-2 and a small MLP, in plain torch. They do not know of otel-ml."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    words: int
    length: int


SMALL = Size(layers=12, heads=12, width=768, words=50257, length=1024)
SCALED_DOWN = Size(layers=2, heads=2, width=32, words=211, length=16)


class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.heads, width = size.heads, size.width
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.attention(self.ln_1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(size.words, size.width), nn.Embedding(size.length, size.width)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.ln_f = nn.LayerNorm(size.width)
        for matrix in (each for each in self.parameters() if each.ndim == 2):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, ids, targets):
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1], device=ids.device))
        logits = F.linear(self.ln_f(self.blocks(x)), self.wte.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Training:
    """Mixed precision, clipping and fused AdamW, and no sync of its own."""

    def __init__(self, machine, model, batches, *, scaled=False):
        self.model, self._batches, self._machine = model, batches, machine
        options = {"fused": True, "capturable": True} if machine.real else {}
        self.optimizer = torch.optim.AdamW(model.parameters(), 3e-4, **options)
        self._scaler = torch.amp.GradScaler(machine.device.type, 256.0, enabled=scaled)

    def batches(self, steps):
        return DataLoader([self._batches[step % len(self._batches)] for step in range(steps)], None)

    def step(self, batch, region=nullcontext):
        machine = self._machine
        self.optimizer.zero_grad()
        half = torch.autocast(machine.device.type, machine.half, machine.real, cache_enabled=False)
        with half, region("forward"):
            loss = self.model(*batch)
        with region("backward"):
            self._scaler.scale(loss).backward()
        self._scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        with region("optimizer"):
            self._scaler.step(self.optimizer)
        self._scaler.update()
        return loss.detach().clone()

    def run(self, steps, region=nullcontext):
        return [self.step(batch, region) for batch in self.batches(steps)]


def gpt2(machine, batch):
    size = SMALL if machine.real else SCALED_DOWN
    torch.manual_seed(0)
    with machine.device:
        model, text = GPT2(size), torch.randint(size.words, (8, batch, size.length + 1))
    batches = [(each[:, :-1].contiguous(), each[:, 1:].contiguous()) for each in text]
    return Training(machine, model, batches, scaled=machine.half == torch.float16)


class MLP(nn.Module):
    """Its kernels give the same bits in each run."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8))

    def forward(self, x, y):
        return F.mse_loss(self.layers(x).float(), y)


def mlp(machine, *, scaled=False, compiler=None):
    torch.manual_seed(0)
    with machine.device:
        model, batches = MLP(), [(torch.randn(32, 16), torch.randn(32, 8)) for _ in range(4)]
    return Training(
        machine, model if compiler is None else torch.compile(model, **compiler), batches, scaled=scaled
    )
