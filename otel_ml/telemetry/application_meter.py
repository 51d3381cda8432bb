"""Measurements for the application's own meter provider."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from opentelemetry import metrics

from otel_ml._version import __version__
from otel_ml.telemetry import names, private_histograms
from otel_ml.telemetry.aggregation import NO_EXAMPLES, Examples
from otel_ml.telemetry.instruments import DURATION_BOUNDS, Instrument
from otel_ml.telemetry.meters import Cap, Labels, Meter, attributes_of
from otel_ml.telemetry.outbox import Outbox
from otel_ml.telemetry.sdk_instrument import SdkInstrument
from otel_ml.tensors import Summary

_FEW, _MANY = 16, 1000  # Values
PATIENCE = 1.0  # Seconds for which anybody waits until measurements are recorded.


class _Call(NamedTuple):
    instrument: Instrument
    labels: Labels
    values: npt.NDArray[Any]
    examples: Examples = NO_EXAMPLES


class ApplicationMeter(Meter):
    """Records through the API, under the application's own Views and readers.

    No API takes a finished histogram, so tensors arrive as their `ml.reduction` gauges only.
    """

    def __init__(
        self, provider: metrics.MeterProvider, common: Mapping[str, Any], outbox: Outbox, max_series: int
    ) -> None:
        super().__init__(Cap(max_series))
        self._provider, self._common, self._outbox = provider, common, outbox
        self._created: dict[Instrument, SdkInstrument] = {}
        self._calls: list[_Call] = []

    def record(
        self,
        instrument: Instrument,
        labels: Labels,
        values: npt.NDArray[Any],
        examples: Examples = NO_EXAMPLES,
    ) -> None:
        if self.cap.admits(instrument, (instrument.name, labels)):
            self._calls.append(_Call(instrument, labels, values, examples))

    def gauge(self, instrument: Instrument, labels: Labels, value: float) -> None:
        self.record(instrument, labels, np.array([value]))

    def snapshot(self, instrument: Instrument, labels: Labels, summary: Summary) -> None:
        pass

    def stamp(self, time: int) -> None:
        pass  # The provider stamps its points when it collects them.

    def hand_over(self) -> None:
        calls, self._calls = self._calls, []
        if calls:
            items = sum(len(call.values) for call in calls)
            if items >= _MANY:
                # Recording takes only CPU, so a caller that is ahead of it loses nothing by waiting.
                self._outbox.wait(time.monotonic() + PATIENCE)
            self._outbox.put(partial(self._make, calls), items=items)

    def _make(self, calls: list[_Call]) -> None:
        for instrument, labels, values, examples in calls:
            if instrument not in self._created:
                self._created[instrument] = SdkInstrument(self._meter_for(instrument), instrument)
            created = self._created[instrument]
            attributes = attributes_of(self._common, instrument, labels)
            # The first makes the series, and those with a span may become its exemplars.
            singly = sorted({0, *examples}) if len(values) else []
            for index in singly:
                created.record(
                    values[index].item(), attributes, examples[index].span if index in examples else None
                )
            rest = np.delete(values, singly) if len(values) > 1 else values[:0]
            worth_it = instrument.kind == "duration" and len(rest) >= _FEW
            if not (worth_it and private_histograms.add(created.histogram, attributes, rest)):
                for value in rest.tolist():
                    created.record(value, attributes, None)

    def _meter_for(self, instrument: Instrument) -> metrics.Meter:
        """A meter has one list of buckets for a name, so each further list gets a scope of its own."""
        if instrument.bounds == DURATION_BOUNDS:
            return self._provider.get_meter(names.SCOPE, __version__)
        buckets = ",".join(map(str, instrument.bounds))
        return self._provider.get_meter(names.SCOPE, __version__, attributes={names.BUCKETS: buckets})
