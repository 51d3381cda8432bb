"""OpenTelemetry by hand: five stock spans a step, batched and encoded but not sent.

The loss is an attribute. NumPy makes the histograms, which are events: the SDK's own take 8 µs a value.
"""

import numpy as np
from opentelemetry import trace
from stock_spans import EncodeAndDiscard, stock_provider

from peers import Tool


class Counting(EncodeAndDiscard):
    losses = histograms = 0

    def export(self, spans):
        self.losses += sum("loss" in span.attributes for span in spans)
        self.histograms += sum(len(span.events) for span in spans)
        return super().export(spans)


class Peer(Tool):
    def __enter__(self):
        self.exporter = Counting()
        self.provider = stock_provider(self.exporter)
        self.phase = self.provider.get_tracer("benchmark").start_as_current_span
        return self

    def step(self):
        return self.phase("step")

    def log(self, step, loss):
        span = trace.get_current_span()
        span.set_attribute("loss", loss.item())
        for name, tensor in self.tensors(step):
            counts, edges = np.histogram(tensor.numpy(), 64)
            span.add_event(name, {"counts": counts.tolist(), "range": edges[[0, -1]].tolist()})

    def flush(self):
        self.provider.force_flush()

    def check(self, steps):
        assert (self.exporter.count, self.exporter.losses) == (5 * steps, steps)
        assert self.exporter.histograms == self.histograms_in(steps)
