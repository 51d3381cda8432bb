"""Where spans and points go: the application's providers, stock exporters, the run folder, or all three."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics.export import MetricExporter, MetricsData, ResourceMetrics, ScopeMetrics
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_ml._faults import warn_once
from otel_ml._version import __version__
from otel_ml.store.fork_gate import Gate
from otel_ml.store.launch import Identity
from otel_ml.telemetry import names, stock
from otel_ml.telemetry.aggregation import as_metrics
from otel_ml.telemetry.meters import ApplicationMeter, Meter, PointMeter
from otel_ml.telemetry.outbox import Outbox
from otel_ml.telemetry.spans import Replayer
from otel_ml.telemetry.step import Step
from otel_ml.telemetry.views import Views

if TYPE_CHECKING:
    from otel_ml.store.writer import RunWriter

Charge = Callable[[int], None]

EXIT_SECONDS = 2.5  # For all backends together. With our own last work, exit stays under 3 s.
_BATCH = {"traces": 512, "metrics": 1000}  # A request stays under gRPC's 4 MiB.
_QUEUE = {"traces": 16_384, "metrics": 131_072}
_POINT_BYTES = 500  # Roughly, for the run folder's queue, which counts bytes.
_GATES = {"traces": Gate(), "metrics": Gate()}  # One each, so that neither waits for the other's backend.
_APPLICATION = "the application's providers"


@dataclass
class _Channel:
    """Gathers one exporter's spans or points, since a request costs as much CPU as a hundred of them."""

    signal: stock.Signal
    exporter: Any
    outbox: Outbox
    seconds: float
    package: Callable[[list[Any]], object]
    destination: str | None = None  # None for the run folder.

    def __post_init__(self) -> None:
        self._items: list[Any] = []
        self._sent = time.monotonic()
        self._charge: Charge | None = None
        self._connected = False
        self.local = self.destination is None
        self.delivered = False

    def add(self, items: list[Any], charge: Charge | None) -> None:
        self._items += items
        self._charge = charge if items else self._charge
        if self.local or len(self._items) >= _BATCH[self.signal]:
            self.send()

    def due(self) -> bool:
        return time.monotonic() - self._sent >= self.seconds

    def restart(self) -> None:
        self._sent = time.monotonic()

    def send(self) -> None:
        items, self._items, length = self._items, [], _BATCH[self.signal]
        for batch in (items[i : i + length] for i in range(0, len(items), length)):
            size = len(batch) * (_POINT_BYTES if self.local else 1)
            self.outbox.put(partial(self._export, batch), items=len(batch), size=size, charge=self._charge)

    def _export(self, batch: list[Any]) -> object:
        if self.local:
            return self.exporter.export(self.package(batch))
        data = self.package(batch)
        with nullcontext() if self._connected else _GATES[self.signal].closed():
            self._connected = True
            delivered = stock.export(self.exporter, data)
        self.delivered |= delivered
        return delivered


class _Collect(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


class Destinations:
    """Not thread-safe. The application's providers are used and never shut down."""

    def __init__(
        self, identity: Identity, epoch: int, views: Views, tracer_provider: Any, meter_provider: Any
    ) -> None:
        self._resource = _resource(identity)
        self._ranked = identity.world_size > 1
        self._unclaimed: RunWriter | None = None
        self._channels: list[_Channel] = []
        self._outboxes: list[tuple[stock.Signal, Outbox]] = []
        self.described: list[str] = []
        self._collected = _Collect()
        private = TracerProvider(resource=self._resource, shutdown_on_exit=False)
        private.add_span_processor(self._collected)
        self._replayer = Replayer(private, identity, epoch)
        common = {names.RUN_ID: identity.run_id, names.RANK: identity.rank}
        self._points = PointMeter(views, common, time.time_ns())
        self._points.time = 0
        self.meters: list[Meter] = []

        self._application_tracer: tuple[Replayer, Outbox] | None = None
        if provider := tracer_provider or _global_provider("traces"):
            outbox = self._outbox("traces", _APPLICATION)
            self._application_tracer = Replayer(provider, identity, epoch), outbox
        else:
            self._add_stock("traces")
        self._application_meter: ApplicationMeter | None = None
        if provider := meter_provider or _global_provider("metrics"):
            outbox = self._outbox("metrics", _APPLICATION)
            self._application_meter = ApplicationMeter(provider, common, outbox)
            self.meters.append(self._application_meter)
        else:
            self._add_stock("metrics")

    @property
    def wants_folder(self) -> bool:
        """Whether the variables ask for the run folder, or nothing else was asked for."""
        return not self.described or stock.FOLDER in stock.exporter_names("traces") + stock.exporter_names(
            "metrics"
        )

    def add_folder(self, writer: RunWriter, outbox: Outbox) -> None:
        self._unclaimed = writer if self._ranked else None  # A lone process's launch is never reused.
        for signal in ("traces", "metrics"):
            self._add(signal, stock.exporter_class(signal, stock.FOLDER)(writer=writer), outbox)

    def calling_span(self) -> trace.SpanContext | None:
        context = trace.get_current_span().get_span_context()
        return context if context.is_valid else None

    @property
    def shares_traces(self) -> bool:
        return self._application_tracer is not None

    @property
    def shares_metrics(self) -> bool:
        return self._application_meter is not None

    def trace(self, steps: Sequence[Step], charge: Charge) -> None:
        self._learn_attempt()
        channels = [channel for channel in self._channels if channel.signal == "traces"]
        if channels:
            for step in steps:
                self._replayer.replay(step)
            spans, self._collected.spans = self._collected.spans, []
            for channel in channels:
                channel.add(spans, charge)
        if self._application_tracer is not None:
            # On a thread, because the application's span processors may export as each span ends.
            replayer, outbox = self._application_tracer
            for step in steps:
                outbox.put(partial(replayer.replay, step), charge=charge)

    def publish(self, charge: Charge | None) -> None:
        """Pass on what the meters were given."""
        points = self._points.take_points()
        for channel in self._channels:
            if channel.signal == "metrics":
                channel.add(points, charge)
        if self._application_meter is not None:
            self._application_meter.hand_over()

    def send(self, *, everything: bool = False) -> None:
        for channel in self._channels:
            if everything or channel.due():
                if channel.signal == "metrics":
                    channel.add(self._points.totals(), None)
                channel.send()
                channel.restart()

    def dropped(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for signal, outbox in self._outboxes:
            counts[signal] = counts.get(signal, 0) + outbox.dropped
        return counts

    def deliveries(self) -> tuple[list[str], list[str]]:
        """The destinations that were reached, and those that were tried in vain."""
        reached = {channel.destination for channel in self._channels if channel.delivered} | {_APPLICATION}
        failed = {channel.destination for channel in self._channels if channel.outbox.dropped}
        return (
            [f"{each} (in part)" if each in failed else each for each in self.described if each in reached],
            [each for each in self.described if each in failed - reached],
        )

    def close(self) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        self.send(everything=True)
        for channel in self._channels:
            if not channel.local:
                channel.outbox.put(channel.exporter.shutdown, items=0)
        for _, outbox in self._outboxes:
            outbox.close(deadline)
        if not any(outbox.thread.is_alive() for _, outbox in self._outboxes):
            stock.untame()

    def _learn_attempt(self) -> None:
        writer, self._unclaimed = self._unclaimed, None
        if writer is not None:
            with suppress(OSError):  # The folder's own thread reports it.
                self._replayer.attempt = writer.attempt_number() or 1
            if self._application_tracer is not None:
                self._application_tracer[0].attempt = self._replayer.attempt

    def _add_stock(self, signal: stock.Signal) -> None:
        for name in stock.exporter_names(signal):
            if name == stock.FOLDER:
                continue
            try:
                kind = stock.exporter_class(signal, name)
                if signal == "metrics" and not issubclass(kind, MetricExporter):
                    raise LookupError("it is a reader: build a MeterProvider with it, and pass that to init")
                exporter = kind()
            except Exception as error:
                warn_once((signal, name), f"cannot export {signal} by {name}: {error}")
                continue
            stock.tame()
            destination = stock.describe(signal, name)
            self._add(signal, exporter, self._outbox(signal, destination), destination)

    def _add(
        self, signal: stock.Signal, exporter: Any, outbox: Outbox, destination: str | None = None
    ) -> None:
        if signal == "traces":
            seconds = stock.number("OTEL_BSP_SCHEDULE_DELAY", 5000) / 1000
            self._channels.append(_Channel(signal, exporter, outbox, seconds, tuple, destination))
            return
        seconds = stock.number("OTEL_METRIC_EXPORT_INTERVAL", 60_000) / 1000
        self._channels.append(_Channel(signal, exporter, outbox, seconds, self._metrics_data, destination))
        if self._points not in self.meters:
            self.meters.append(self._points)

    def _outbox(self, signal: stock.Signal, destination: str) -> Outbox:
        if destination not in self.described:
            self.described.append(destination)
        outbox = Outbox(f"{signal} to {destination}", _QUEUE[signal])
        self._outboxes.append((signal, outbox))
        return outbox

    def _metrics_data(self, points: list[Any]) -> MetricsData:
        scope = ScopeMetrics(InstrumentationScope(names.SCOPE, __version__), as_metrics(points), "")
        return MetricsData([ResourceMetrics(self._resource, [scope], "")])

    @property
    def seconds(self) -> float:
        """How often `send` should be called."""
        return min((channel.seconds for channel in self._channels), default=math.inf)


def _global_provider(signal: stock.Signal) -> Any:
    """The provider that the application set, if it did and it leads anywhere but to our own folder."""
    provider: object = trace.get_tracer_provider() if signal == "traces" else metrics.get_meter_provider()
    placeholder = any(word in type(provider).__name__ for word in ("Proxy", "NoOp"))
    return None if placeholder or stock.exporter_names(signal) == [stock.FOLDER] else provider


def _resource(identity: Identity) -> Resource:
    ours = {names.RUN_ID: identity.run_id, names.RANK: identity.rank}
    configured = OTELResourceDetector().detect().attributes
    # Two processes under one instance id would write to the same series.
    instance = configured.get("service.instance.id") or f"{identity.run_id}-{os.urandom(3).hex()}"
    if "service.instance.id" not in configured or not identity.first:
        instance = f"{instance}-{identity.worker}"
    service = configured.get(SERVICE_NAME) or _program_name()
    return Resource.create({**ours, SERVICE_NAME: service, "service.instance.id": instance})  # type: ignore[dict-item]


def _program_name() -> str:
    """`train` for `python train.py` and for `python -m train`."""
    path = sys.argv[0] if getattr(sys, "argv", None) else ""
    stem = os.path.splitext(os.path.basename(path))[0]
    if stem == "__main__":
        stem = os.path.basename(os.path.dirname(path))
    return stem if stem and not stem.startswith("-") else "python"
