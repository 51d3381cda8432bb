"""An application with a tracer provider of its own, and the spans that it ended up with."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_ml


class Application:
    def __init__(self):
        self.exporter, self.tracers = InMemorySpanExporter(), TracerProvider()
        self.tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.tracers.get_tracer("application")

    def init(self, **settings):
        return otel_ml.init(tracer_provider=self.tracers, quiet=True, **settings)

    def named(self, *beginnings):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(beginnings)]

    def parents(self, *beginnings):
        """Each such span's parent. A step's name gets its number."""
        names = {
            span.context.span_id: f"{span.name} {span.attributes.get('ml.step', '')}".strip()
            for span in self.named("")
        }
        spans = self.named(*beginnings)
        return {names[span.context.span_id]: span.parent and names[span.parent.span_id] for span in spans}


@pytest.fixture
def application(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Application()
