"""The stock SDK as a peer: a batch processor and OTLP encoding, with no network."""

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult


class EncodeAndDiscard(SpanExporter):
    count = 0

    def export(self, spans):
        self.count += len(spans)
        encode_spans(spans).SerializeToString()
        return SpanExportResult.SUCCESS


def stock_provider(exporter=None):
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter or EncodeAndDiscard(), max_queue_size=16_384))
    return provider
