"""Backends that share a base class stream a recurrent model's tokens, and some readers leave early."""

import json
from abc import ABC, abstractmethod
from itertools import islice

import torch

from tests.adapters.programs.marks import component, marked


class CharModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = (
            torch.nn.Embedding(20, 8),
            torch.nn.GRUCell(8, 8),
            torch.nn.Linear(8, 20),
        )

    def forward(self, token, state):
        state = self.cell(self.embed(token), state)
        return self.head(state), state


@component
class Backend(ABC):
    @abstractmethod
    def generate(self, token, length): ...


class Greedy(Backend):
    @torch.no_grad()
    def generate(self, token, length):
        token, state = torch.tensor([token]), None
        for _ in range(length):
            logits, state = model(token, state)
            token = logits.argmax(1)
            yield token.item()


class Shouting(Greedy):
    def generate(self, token, length):
        for each in super().generate(token, length):
            yield 2 * each


@component
def events(backend, prompt):
    for token in backend.generate(prompt, 6):
        yield f"data: {token}\n\n"


torch.manual_seed(0)
model = CharModel().eval()
texts = [list(events(Greedy(), prompt)) for prompt in range(4)]
texts += [list(islice(events(Shouting(), prompt), 2)) for prompt in range(3)]

calls = {"events": 7, "Greedy": 4, "Shouting": 3} if marked else {}
print(json.dumps({"steps": {"predict": sum(map(len, texts))}, "calls": calls, "result": texts}))
