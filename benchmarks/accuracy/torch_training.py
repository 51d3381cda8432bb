"""Four small PyTorch models of 8 by 8 digits, and an ordinary loop in which a fault can be planted."""

import math
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from .cases import digits

ACTIVATIONS = {
    "relu": (nn.ReLU, F.relu),
    "tanh": (nn.Tanh, torch.tanh),
    "sigmoid": (nn.Sigmoid, torch.sigmoid),
    "gelu": (nn.GELU, F.gelu),
}


class Recurrent(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.rnn = kind(8, width, batch_first=True)

    def forward(self, x):
        return self.rnn(x.view(-1, 8, 8))[0][:, -1]


class Attending(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.place = nn.Linear(16, width), nn.Parameter(torch.randn(4, width) * 0.5)
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))

    def forward(self, x):
        return self.block(self.embed(x.view(-1, 4, 16)) + self.place, self.mask).mean(1)


class Net(nn.Module):
    """A stem, then `layers` with an activation each, as a module or a function, and a head."""

    def __init__(self, draw, kind, activation="relu", depth=None, outputs=10, dropout=0.0, norm=False):
        super().__init__()
        width = draw.choice([8, 12] if kind == "cnn" else [32, 48, 64])
        if kind == "cnn":
            self.stem = nn.Unflatten(1, (1, 8, 8))
            sizes = [1, *[width] * (depth or 2)]
            layers = [nn.Conv2d(size, width, 3, padding=1, bias=not norm) for size in sizes[:-1]]
        else:
            if kind == "rnn":
                self.stem = Recurrent(draw.choice([nn.LSTM, nn.GRU, nn.RNN]), width)
            else:
                self.stem = Attending(width) if kind == "transformer" else nn.Identity()
            sizes = [64 if kind == "mlp" else width, *[width] * (depth or (3 if kind == "mlp" else 1))]
            layers = [nn.Linear(size, width) for size in sizes[:-1]]
        module, self.function = ACTIVATIONS[activation]
        self.layers = nn.ModuleList(layers)
        normalise = nn.BatchNorm2d if kind == "cnn" else nn.LayerNorm
        self.norms = nn.ModuleList(normalise(width) for _ in layers) if norm else None
        self.acts = nn.ModuleList(module() for _ in layers) if draw.random() < 0.5 else None
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(width * (64 if kind == "cnn" else 1), outputs)

    def forward(self, x):
        x = self.stem(x)
        for index, layer in enumerate(self.layers):
            x = layer(x) if self.norms is None else self.norms[index](layer(x))
            x = self.function(x) if self.acts is None else self.acts[index](x)
        return self.head(self.drop(x.flatten(1)))


class Images(Dataset):
    delay = 0.0  # For each batch.

    def __init__(self, images, labels):
        self.images, self.labels = torch.from_numpy(images), torch.from_numpy(labels)

    def __len__(self):
        return len(self.labels)

    def __getitems__(self, indices):
        if self.delay:
            time.sleep(self.delay)
        return self.images[indices], self.labels[indices]


class Training:
    """Change its attributes, then `run` it."""

    schedule = None  # From a step's number to a factor of the learning rate.
    precision = None
    clip = None
    micro_batches = 1
    noise = 0.1
    validates = True

    def __init__(self, draw, kind, *, steps=None, data=None, regression=False, **shape):
        torch.manual_seed(draw.getrandbits(32))
        self.steps, self.batch_size = steps or draw.randrange(220, 320), draw.choice([32, 64])
        self.train, self.held = (Images(*each) for each in data or digits(draw))
        self.net = self.model = Net(draw, kind, outputs=1 if regression else 10, **shape)
        self.criterion = nn.MSELoss() if regression else nn.CrossEntropyLoss()
        if regression:
            for each in (self.train, self.held):
                each.labels = each.labels[:, None] / 4.5 - 1
        self.optimizer = torch.optim.Adam(self.net.parameters(), draw.choice([2e-3, 3e-3, 5e-3]))
        self.before = lambda step, x, y: None  # It may change the batch in place, or return another.
        self.after = lambda step: None  # The backward pass.
        self.losses, self.validation = [], []

    def run(self):
        scaler = torch.amp.GradScaler(
            "cpu", 2.0**24, growth_interval=50, enabled=self.precision == torch.half
        )
        scheduler = self.schedule and torch.optim.lr_scheduler.LambdaLR(self.optimizer, self.schedule)
        batches = self._batches()
        for step in range(self.steps):
            self.model.zero_grad()
            self.losses.append(
                sum(self._learn(step, next(batches), scaler) for _ in range(self.micro_batches))
            )
            self.after(step)
            if self.clip:
                scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.net.parameters(), self.clip)
            scaler.step(self.optimizer)
            scaler.update()
            if scheduler:
                scheduler.step()
            if self.validates and (step + 1) % 40 == 0:
                self.validation.append(self._validate())
        return self

    def first_bad_loss(self):
        return next((step for step, loss in enumerate(self.losses) if not math.isfinite(loss)), None)

    def gradient_norms(self):
        """By layer."""
        pairs = ((name, each.grad) for name, each in self.net.named_parameters() if each.ndim > 1)
        return {name.rpartition(".")[0]: each.double().norm().item() for name, each in pairs}

    def inputs_of(self, index):
        """What one activation is given over the validation set, by unit. It runs like any evaluation."""
        seen = []
        with self.net.layers[index].register_forward_hook(lambda module, x, y: seen.append(y)):
            self._validate()
        return torch.cat(seen).movedim(1, -1).flatten(0, -2)

    def _learn(self, step, batch, scaler):
        x, y = batch
        x = x + self.noise * torch.randn_like(x)
        x, y = self.before(step, x, y) or (x, y)
        with torch.autocast("cpu", self.precision, enabled=self.precision is not None):
            loss = self.criterion(self.model(x), y) / self.micro_batches
        scaler.scale(loss).backward()
        return loss.item()

    def _batches(self):
        while True:
            yield from DataLoader(self.train, self.batch_size, shuffle=True, drop_last=True, collate_fn=tuple)

    def _validate(self):
        self.net.eval()
        with torch.no_grad():
            batches = DataLoader(self.held, 100, collate_fn=tuple)
            loss = np.mean([self.criterion(self.net(x), y).item() for x, y in batches])
        self.net.train()
        return loss
