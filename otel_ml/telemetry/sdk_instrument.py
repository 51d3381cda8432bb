"""One of our instruments, created on a real meter of any supported version of OpenTelemetry."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from otel_ml.telemetry.instruments import Instrument

_NO_SPAN = Context({"otel_ml": True})  # An empty one would stand for the current one.


class SdkInstrument:
    def __init__(self, meter: Any, instrument: Instrument) -> None:
        described = instrument.name, instrument.unit, instrument.description
        if instrument.kind == "gauge":
            self._record = meter.create_gauge(*described).set
        elif instrument.kind == "counter":
            self._record = meter.create_counter(*described).add
        elif instrument.kind == "level":
            self._record = meter.create_up_down_counter(*described).add
        else:
            try:
                advice = instrument.bounds if instrument.kind == "duration" else None
                self.histogram = meter.create_histogram(
                    *described, explicit_bucket_boundaries_advisory=advice
                )
            except TypeError:  # Before OpenTelemetry 1.30.
                self.histogram = meter.create_histogram(*described)
            self._record = self.histogram.record
        self._takes_context = "context" in self._record.__code__.co_varnames

    def record(self, value: float, attributes: Mapping[str, Any], span: trace.SpanContext | None) -> None:
        if self._takes_context:
            self._record(value, attributes, context=_inside(span))
        else:
            self._record(value, attributes)


def _inside(span: trace.SpanContext | None) -> Context:
    return _NO_SPAN if span is None else trace.set_span_in_context(trace.NonRecordingSpan(span), _NO_SPAN)
