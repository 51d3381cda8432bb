"""The program that `overhead.py` measures: a small transformer's training loop, as `paired.py` wants it.

It does not know of otel-ml. Its options add a peer's calls, or a known cost as a control.
"""

import argparse
import sys
import tempfile
import time
from contextlib import nullcontext

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WARM_UP, BATCH, WIDTH, WORDS = 3, 4, 256, 256


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(4))
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))).flatten(0, 1)


class Nothing:
    def span(self, name):
        return nullcontext()

    def log(self, step, model, loss):
        pass

    def close(self):
        pass


class Planted(Nothing):
    """500 µs a step, which the method must be able to see."""

    def log(self, step, model, loss):
        until = time.thread_time_ns() + 500_000
        while time.thread_time_ns() < until:
            pass


class Spans(Nothing):
    """OpenTelemetry by hand: a span for the step and each phase. No tensors."""

    def __init__(self):
        from stock_spans import stock_provider

        self.provider = stock_provider()
        self.span = self.provider.get_tracer("benchmark").start_as_current_span

    def close(self):
        self.provider.shutdown()


class TensorBoard(Nothing):
    """The loss on each step, and weight and gradient histograms on every hundredth."""

    def __init__(self):
        from torch.utils.tensorboard import SummaryWriter

        self.folder = tempfile.TemporaryDirectory()
        self.writer = SummaryWriter(self.folder.name)
        self.close = self.writer.close

    def log(self, step, model, loss):
        self.writer.add_scalar("loss", loss.item(), step)
        for name, parameter in model.named_parameters() if step % 100 == 0 else ():
            self.writer.add_histogram(name, parameter, step)
            self.writer.add_histogram(f"gradient/{name}", parameter.grad, step)


def main():
    tools = {"nothing": Nothing, "planted": Planted, "spans": Spans, "tensorboard": TensorBoard}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int)
    parser.add_argument("length", type=int)
    parser.add_argument("tool", choices=tools)
    options = parser.parse_args()

    torch.manual_seed(0)
    tool, model, criterion = tools[options.tool](), Transformer(), nn.CrossEntropyLoss()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    words = torch.randint(WORDS, (2, (WARM_UP + options.steps) * BATCH, options.length))
    batches = iter(DataLoader(TensorDataset(*words), BATCH))
    for step in range(WARM_UP + options.steps):
        if step == WARM_UP:
            print("ready", flush=True)
            sys.stdin.readline()
            start = time.process_time()
        with tool.span("step"):
            with tool.span("data"):
                tokens, targets = next(batches)
            with tool.span("forward"):
                optimizer.zero_grad()
                loss = criterion(model(tokens), targets.flatten())
            with tool.span("backward"):
                loss.backward()
            with tool.span("optimizer"):
                optimizer.step()
            tool.log(step, model, loss)
    tool.close()
    if recorder := sys.modules.get("otel_ml"):
        recorder.shutdown()  # What exit would do, so that it is counted.
    print(time.process_time() - start)


if __name__ == "__main__":
    main()
