"""torchtel: four stock spans a step, batched and encoded but not sent. It has no loss or histograms."""

from opentelemetry import trace
from stock_spans import EncodeAndDiscard, stock_provider
from torchtel import PyTorchInstrumentor

from peers import Tool


class Peer(Tool):
    def __enter__(self):
        self.exporter = EncodeAndDiscard()
        self.provider = stock_provider(self.exporter)
        trace.set_tracer_provider(self.provider)
        self.instrumentor = PyTorchInstrumentor().instrument(model=self.model)
        return self

    def __exit__(self, *error):
        self.instrumentor.uninstrument()

    def flush(self):
        self.provider.force_flush()

    def check(self, steps):
        assert self.exporter.count >= 4 * steps  # An epoch's end has one more.
