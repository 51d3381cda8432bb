"""The application's own providers. They are used as they are, and never shut down."""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from opentelemetry import metrics, trace

from otel_ml._faults import contain
from otel_ml._version import __version__
from otel_ml.telemetry import names, private, private_histograms
from otel_ml.telemetry.aggregation import NO_EXAMPLES, Examples
from otel_ml.telemetry.instruments import DURATION_BOUNDS, Instrument
from otel_ml.telemetry.meters import Cap, Labels, Meter, attributes_of
from otel_ml.telemetry.outbox import Outbox
from otel_ml.telemetry.sdk_instrument import SdkInstrument
from otel_ml.telemetry.sending import variables
from otel_ml.tensors import Summary

NAME = "the application's providers"

_FEW, _MANY = 16, 1000  # Values
_PATIENCE = 1.0  # Seconds
_refreshers: weakref.WeakKeyDictionary[Any, list[Callable[[], None]]] = weakref.WeakKeyDictionary()


def global_provider(signal: variables.Signal) -> Any:
    """The provider that the application set, if it did and it leads anywhere but to our own folder."""
    provider: object = trace.get_tracer_provider() if signal == "traces" else metrics.get_meter_provider()
    if any(word in type(provider).__name__ for word in ("Proxy", "NoOp")):
        return None
    return None if variables.exporter_names(signal) == [variables.FOLDER] else provider


def catch_up_first(provider: Any, catch_up: Callable[[bool], None]) -> Callable[[], None]:
    """We hand steps over in batches, so a provider that is flushed or shut down asks for them first.

    `catch_up` is told whether this is the end. Returns what undoes it.
    """
    own, process = getattr(provider, "__dict__", {}), os.getpid()

    def wrap(method: Callable[..., Any], final: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            try:
                if os.getpid() == process and not private.on_our_thread():  # A fork has a run of its own.
                    catch_up(final)
            except Exception as error:
                contain(error, "handing over to the application's provider")
            return method(*arguments, **options)

        return wrapper

    methods = [name for name in ("force_flush", "shutdown") if hasattr(provider, name)]
    before = {name: own[name] for name in methods if name in own}
    wrappers = {name: wrap(getattr(provider, name), name == "shutdown") for name in methods}
    own.update(wrappers)

    def undo() -> None:
        for name, wrapper in wrappers.items():
            if own.get(name) is wrapper:
                del own[name]
                if name in before:
                    own[name] = before[name]

    return undo


def refresh_when_collected(provider: Any, tick: Callable[[], None], outbox: Outbox) -> Callable[[], None]:
    """A reader finds every call so far, since it first asks a gauge of ours, which has no value.

    Returns what undoes it. An instrument cannot be taken back, so the next run finds that one.
    """
    process = os.getpid()

    def refresh() -> None:
        try:
            if os.getpid() == process and not private.on_our_thread():
                tick()
                outbox.wait(time.monotonic() + _PATIENCE)
        except Exception as error:
            contain(error, "handing over to the application's provider")

    def observe(options: object) -> list[metrics.Observation]:
        for each in refreshers[:]:
            each()
        return []

    known, refreshers = provider in _refreshers, _refreshers.setdefault(provider, [])
    if not known:
        provider.get_meter(names.SCOPE, __version__).create_observable_gauge(names.REFRESH, [observe])
    refreshers.append(refresh)
    return partial(refreshers.remove, refresh)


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
                self._outbox.wait(time.monotonic() + _PATIENCE)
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
