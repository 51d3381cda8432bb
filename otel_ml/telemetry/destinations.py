"""Where spans and points go: the application's providers, stock exporters, the run folder, or all three."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.trace import NoOpTracer, Span, SpanContext, Tracer

from otel_ml._faults import warn_once
from otel_ml._forks import unanswered
from otel_ml.store.launch import Identity, server_master
from otel_ml.store.notes import Note
from otel_ml.telemetry import application, incident_spans, limits, names, private, resource
from otel_ml.telemetry.application import Application, Feeder
from otel_ml.telemetry.meters import Meter, PointMeter
from otel_ml.telemetry.outbox import Charge, Outbox
from otel_ml.telemetry.points import Points, parts_of
from otel_ml.telemetry.sending import stock, variables
from otel_ml.telemetry.sending.channels import Channel, FolderChannel, PushChannel, ScrapeChannel
from otel_ml.telemetry.sending.variables import FOLDER, OTLP, SCRAPE, SIGNALS, Signal
from otel_ml.telemetry.spans import StepTracer
from otel_ml.telemetry.stamps import now
from otel_ml.telemetry.step import Step
from otel_ml.telemetry.views import Views

if TYPE_CHECKING:
    from otel_ml.store.writer import RunWriter

EXIT_SECONDS = 2.5  # For all backends together. With our own last work, exit stays under 3 s.
_IN_OUTAGE_SECONDS = 0.25  # For a loader's or a pool's worker: its parent's next step waits for it.


class _Collect(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


class Destinations:
    """Not thread-safe, but for `begin_live` and `tracer`."""

    def __init__(
        self,
        identity: Identity,
        epoch: int,
        views: Views,
        providers: dict[Signal, Any],
        max_series: int,
        feeder: Feeder,
        channels: Sequence[Channel] | None = None,
    ) -> None:
        """With `channels`, there is no other destination."""
        self._sealed = channels is not None
        self._identity, self.epoch, self._views = identity, epoch, views
        self._max_series, self._feeder = max_series, feeder
        providers = {s: providers[s] or application.global_provider(s) for s in SIGNALS if not self._sealed}
        self._resource = resource.of_process(identity, private.resource_of(providers.get("metrics")))
        self._unclaimed: RunWriter | None = None
        self._channels = list(channels or ())
        self._retired: list[Channel] = []
        self._collected = _Collect()
        for name, problem in limits.problems().items():
            warn_once(name, f"{problem}; it is ignored")
        with limits.only_good():
            own_provider = TracerProvider(resource=self._resource, shutdown_on_exit=False)
            bare_provider = TracerProvider(resource=self._resource, shutdown_on_exit=False)
        self._bare_tracer = StepTracer(bare_provider, identity, epoch).tracer
        own_provider.add_span_processor(self._collected)
        self._step_tracer = StepTracer(own_provider, identity, epoch)
        self.common: dict[str, Any] = {names.RUN_ID: identity.run_id, names.RANK: identity.rank}
        self._points = PointMeter(views, self.common, time.time_ns(), max_series)

        self._application = Application(feeder)
        for signal, provider in providers.items():
            # The API cannot take a tensor's histogram, so those go to the same backend by our own exporter.
            if not provider or signal == "metrics":
                self._add_stock(signal, only=OTLP if provider else None)
            if provider:
                self._adopt(signal, provider)

    @property
    def wants_folder(self) -> bool:
        """Whether the variables ask for the run folder, or nothing else was asked for."""
        listed = any(FOLDER in variables.exporter_names(signal) for signal in SIGNALS)
        return listed or not (self._channels or self._application.outboxes)

    @property
    def shares_traces(self) -> bool:
        return self._application.tracer is not None

    @property
    def shares_metrics(self) -> bool:
        return self._application.meter is not None

    @property
    def meters(self) -> list[Meter]:
        return self._meters(self._of("metrics"))

    @property
    def seconds(self) -> float:
        """How often `send` should be called."""
        return min((channel.seconds for channel in self._channels), default=math.inf)

    def add_folder(self, writer: RunWriter, outbox: Outbox) -> None:
        for signal in SIGNALS:
            exporter = stock.exporter_class(signal, FOLDER)(_writer=writer)
            self._channels.append(FolderChannel(signal, exporter, outbox, self._resource))

    def number_attempt_by(self, writer: RunWriter) -> None:
        if self._identity.world_size > 1:  # A lone process's launch is never reused.
            self._unclaimed = writer

    def look_for_providers(self) -> bool:
        """The application may set its providers late. They take over from the stock exporters."""
        known = len(self._application.outboxes)
        for signal in () if self._sealed else SIGNALS:
            if signal not in self._application.outboxes and (provider := application.global_provider(signal)):
                if signal == "traces":
                    self._retired += [channel for channel in self._of(signal) if channel.name]
                    self._channels = [channel for channel in self._channels if channel not in self._retired]
                    for channel in self._retired:
                        channel.send()
                self._adopt(signal, provider)
        return len(self._application.outboxes) > known

    def begin_live(self, step: Step, *, sure: bool) -> Span:
        assert self._application.tracer is not None
        self._learn_attempt()
        return self._application.tracer.begin(step, sure=sure)

    def abandon_live(self, spans: Sequence[Span], end: int) -> None:
        self._application.abandon(spans, end)

    def trace(self, steps: Sequence[Step], charge: Charge) -> list[SpanContext]:
        """Returns each step's span, or nothing if spans go nowhere."""
        self._learn_attempt()
        roots = []
        if channels := self._of("traces"):
            with private.quiet():
                for step in steps:
                    roots.append(self._step_tracer.begin(step))
                    self._step_tracer.finish(step, roots[-1])
            spans, self._collected.spans = self._collected.spans, []
            for channel in channels:
                channel.add(spans, charge)
        if self.shares_traces:
            roots = self._application.add_steps(steps, charge)
        return [root.get_span_context() for root in roots]

    @property
    def tracer(self) -> Tracer:
        """For spans that their maker ends, and then gives to `add_spans`."""
        if self._application.tracer is not None:
            return self._application.tracer.tracer
        return self._bare_tracer if self._of("traces") else NoOpTracer()

    def add_spans(self, spans: list[ReadableSpan]) -> None:
        for channel in self._of("traces"):
            channel.add(spans, None)

    def trace_incident(self, note: Note) -> None:
        self._learn_attempt()
        emit = partial(incident_spans.emit, note=note, at=now(), epoch=self.epoch)
        with private.quiet():
            emit(self._step_tracer)
        spans, self._collected.spans = self._collected.spans, []
        self.add_spans(spans)
        if self._application.tracer is not None:
            self._application.outboxes["traces"].put(partial(emit, self._application.tracer))

    def publish(self, charge: Charge | None) -> None:
        """Pass on what the meters were given."""
        points = self._points.take_points()
        for channel in self._of("metrics"):
            self._give(channel, points, charge)
        if self._application.meter is not None:
            self._application.meter.hand_over()

    def send(self, measure: Callable[[list[Meter]], None], *, everything: bool = False) -> None:
        """Serve the channels that are due. `measure` gives their meters what is measured only then."""
        due = [channel for channel in self._channels if everything or channel.due()]
        metrics = [channel for channel in due if channel.signal == "metrics"]
        measure(self._meters(metrics))
        if metrics:
            self._points.stamp(now() + self.epoch)  # Not the wall clock, which can jump.
        self.publish(None)
        totals = self._points.totals() if metrics else []
        for channel in due:
            if channel.signal == "metrics":
                self._give(channel, totals, None)
            channel.send()

    def wait_for_application(self) -> None:
        self._application.wait(time.monotonic() + EXIT_SECONDS)

    def wait(self, deadline: float) -> None:
        """For what was sent."""
        pushing = [channel.outbox for channel in self._channels if isinstance(channel, PushChannel)]
        for outbox in (*pushing, *self._application.outboxes.values()):
            outbox.wait(deadline)

    def flush_application(self) -> None:
        """For a process that is about to die of a signal."""
        self._application.flush()

    def dropped(self) -> dict[str, int]:
        counts = Counter[str](
            {signal: outbox.dropped for signal, outbox in self._application.outboxes.items()}
        )
        for channel in (*self._channels, *self._retired):
            counts[channel.signal] += channel.dropped
        return dict(counts)

    def deliveries(self) -> tuple[list[str], list[str]]:
        """The destinations that were reached, and those that were tried in vain."""
        channels = [channel for channel in (*self._channels, *self._retired) if channel.name]
        reached = dict.fromkeys(str(channel.name) for channel in channels if channel.delivered)
        in_part = {channel.name for channel in channels if channel.dropped}
        failed = dict.fromkeys(str(channel.name) for channel in channels if channel.failed)
        return (
            [application.NAME] * bool(self._application.outboxes)
            + [f"{name} (in part)" if name in in_part else name for name in reached],
            [name for name in failed if name not in reached],
        )

    def close(self) -> None:
        channels = (*self._channels, *self._retired)
        is_worker = self._identity.child is not None and server_master() is None
        hurried = is_worker and any(channel.name in unanswered for channel in channels if channel.name)
        deadline = time.monotonic() + (_IN_OUTAGE_SECONDS if hurried else EXIT_SECONDS)
        self._application.let_go()
        for channel in channels:
            channel.hurry(deadline)
        for channel in channels:
            channel.close(deadline)
        for outbox in self._application.outboxes.values():
            outbox.close(deadline)
        outboxes = [
            *self._application.outboxes.values(),
            *(c.outbox for c in channels if isinstance(c, PushChannel)),
        ]
        if not any(outbox.thread.is_alive() for outbox in outboxes):
            private.untame()

    def _of(self, signal: Signal) -> list[Channel]:
        return [channel for channel in self._channels if channel.signal == signal]

    def _meters(self, channels: list[Channel]) -> list[Meter]:
        own: list[Meter] = [self._points] if channels else []
        return own if self._application.meter is None else [*own, self._application.meter]

    def _give(self, channel: Channel, points: Sequence[Any], charge: Charge | None) -> None:
        if channel.name and self._application.meter is not None:
            # The application sends the rest.
            points = Points(each for each in parts_of(points) if each[0].snapshots)
        channel.add(points, charge)

    def _adopt(self, signal: Signal, provider: Any) -> None:
        if signal == "traces":
            tracer = StepTracer(provider, self._identity, self.epoch)
            tracer.attempt = self._step_tracer.attempt
            self._application.use_traces(provider, tracer)
        else:
            self._views.adopt(private.views_of(provider))
            self._application.use_metrics(provider, self.common, self._max_series)

    def _add_stock(self, signal: Signal, only: str | None) -> None:
        for name in variables.exporter_names(signal):
            if name == FOLDER or only not in (None, name):
                continue
            try:
                if (signal, name) == ("metrics", SCRAPE):
                    self._channels.append(
                        ScrapeChannel(self._identity.rank, self._resource, self._feeder.tick)
                    )
                else:
                    self._channels.append(PushChannel(stock.link(signal, name), self._resource))
            except variables.Misconfigured as error:
                warn_once(str(error), f"cannot export by {name}: {error}")

    def _learn_attempt(self) -> None:
        writer, self._unclaimed = self._unclaimed, None
        if writer is not None:
            with suppress(OSError):  # The folder's own thread reports it.
                self._step_tracer.attempt = writer.attempt_number() or 1
            if self._application.tracer is not None:
                self._application.tracer.attempt = self._step_tracer.attempt
