"""The application's own providers. They are used as they are, and never shut down."""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from opentelemetry import metrics, trace

from otel_ml._faults import contain
from otel_ml._version import __version__
from otel_ml.telemetry import names, private
from otel_ml.telemetry.application_meter import PATIENCE, ApplicationMeter
from otel_ml.telemetry.outbox import Charge, Outbox
from otel_ml.telemetry.sending import variables
from otel_ml.telemetry.sending.channels import QUEUE
from otel_ml.telemetry.spans import StepTracer
from otel_ml.telemetry.step import Step

NAME = "the application's providers"

_refreshers: weakref.WeakKeyDictionary[Any, list[Callable[[], None]]] = weakref.WeakKeyDictionary()


class Feeder(Protocol):
    """What a destination calls when it is asked for news. Any thread may."""

    def tick(self) -> None: ...

    def catch_up(self, final: bool) -> None: ...


class Application:
    """Its providers work on threads of ours, since a span processor may export as each span ends."""

    def __init__(self, feeder: Feeder) -> None:
        self.outboxes: dict[variables.Signal, Outbox] = {}  # One for each provider that is in use.
        self.tracer: StepTracer | None = None
        self.meter: ApplicationMeter | None = None
        self._feeder = feeder
        self._providers: list[Any] = []
        self._undo: list[Callable[[], None]] = []

    def use_traces(self, provider: Any, tracer: StepTracer) -> None:
        self._use("traces", provider)
        self.tracer = tracer

    def use_metrics(self, provider: Any, common: Mapping[str, Any], max_series: int) -> None:
        outbox = self._use("metrics", provider)
        private.tame()
        self._undo.append(_refresh_when_collected(provider, self._feeder.tick, outbox))
        self.meter = ApplicationMeter(provider, common, outbox, max_series)

    def add_steps(self, steps: Sequence[Step], charge: Charge) -> list[trace.Span]:
        """Returns each step's span."""
        tracer = self.tracer
        assert tracer is not None
        roots = [step.live[0] if step.live else tracer.begin(step) for step in steps]
        for step, root in zip(steps, roots, strict=True):
            self.outboxes["traces"].put(partial(tracer.finish, step, root), charge=charge)
            self.abandon(step.live[1:], step.end)
        return roots

    def abandon(self, spans: Sequence[trace.Span], end: int) -> None:
        for span in spans:
            assert self.tracer is not None
            self.outboxes["traces"].put(partial(self.tracer.abandon, span, end))

    def wait(self, deadline: float) -> None:
        for outbox in list(self.outboxes.values()):
            outbox.wait(deadline)

    def flush(self) -> None:
        for provider in self._providers:
            with suppress(Exception):  # They are the application's, and may be shut down already.
                provider.force_flush()

    def let_go(self) -> None:
        """The providers no longer ask us for news."""
        for undo in self._undo:
            undo()

    def _use(self, signal: variables.Signal, provider: Any) -> Outbox:
        self.outboxes[signal] = Outbox(f"{signal} to {NAME}", QUEUE[signal])
        self._undo.append(_catch_up_first(provider, self._feeder.catch_up))
        self._providers.append(provider)
        return self.outboxes[signal]


def global_provider(signal: variables.Signal) -> Any:
    """The provider that the application set, if it did and it leads anywhere but to our own folder."""
    provider: object = trace.get_tracer_provider() if signal == "traces" else metrics.get_meter_provider()
    if any(word in type(provider).__name__ for word in ("Proxy", "NoOp")):
        return None
    return None if variables.exporter_names(signal) == [variables.FOLDER] else provider


def _catch_up_first(provider: Any, catch_up: Callable[[bool], None]) -> Callable[[], None]:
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


def _refresh_when_collected(provider: Any, tick: Callable[[], None], outbox: Outbox) -> Callable[[], None]:
    """A reader finds every call so far, since it first asks a gauge of ours, which has no value.

    Returns what undoes it. An instrument cannot be taken back, so the next run finds that one.
    """
    process = os.getpid()

    def refresh() -> None:
        try:
            if os.getpid() == process and not private.on_our_thread():
                tick()
                outbox.wait(time.monotonic() + PATIENCE)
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
