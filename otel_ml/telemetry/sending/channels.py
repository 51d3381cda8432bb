"""A channel takes one signal to one place: a backend, the run folder, or the page that is scraped."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opentelemetry.sdk.resources import Resource

from otel_ml.telemetry.outbox import Charge, Outbox
from otel_ml.telemetry.sending import batches, exposition, variables
from otel_ml.telemetry.sending.answers import Answer, Cause
from otel_ml.telemetry.sending.courier import Courier
from otel_ml.telemetry.sending.stock import Link, OtlpLink
from otel_ml.telemetry.sending.timeline import Timeline
from otel_ml.telemetry.sending.variables import Signal, number

QUEUE = {"traces": 16_384, "metrics": 131_072}
BATCH = {"traces": 512, "metrics": 4000}
_INTERVALS = {"traces": ("OTEL_BSP_SCHEDULE_DELAY", 5000), "metrics": ("OTEL_METRIC_EXPORT_INTERVAL", 60_000)}
# A small request costs much for each item, but thinning its items would save little of that.
_MOST_COST = {"traces": 300_000, "metrics": 20_000}
_FOLDER_BATCH = 1000
_POINT_BYTES = 500  # Roughly, for the run folder's queue, which counts bytes.


class Channel(ABC):
    """`send` is called when it is `due`, just after it was given the totals."""

    name: str | None = None  # Of the destination, for the report. The run folder has lines of its own.
    delivered = False
    failed = False
    dropped = 0

    def __init__(self, signal: Signal) -> None:
        self.signal = signal
        self.seconds = number(*_INTERVALS[signal]) / 1000
        self._sent = time.monotonic()

    @abstractmethod
    def add(self, items: Sequence[Any], charge: Charge | None) -> None: ...

    def due(self) -> bool:
        return time.monotonic() - self._sent >= self.seconds

    def send(self) -> None:
        self._sent = time.monotonic()

    def hurry(self, deadline: float) -> None:  # noqa: B027
        """The end is near. All channels are told before any is closed, so that they share the wait."""

    def close(self, deadline: float) -> None:  # noqa: B027
        pass


def packager(signal: Signal, resource: Resource) -> Callable[[Any], object]:
    return tuple if signal == "traces" else partial(batches.metrics_data, resource)


def cut(items: Sequence[Any], length: int) -> list[Sequence[Any]]:
    return [items[start : start + length] for start in range(0, len(items), length)]


class FolderChannel(Channel):
    def __init__(self, signal: Signal, exporter: Any, outbox: Outbox, resource: Resource) -> None:
        super().__init__(signal)
        self._exporter, self._outbox, self._package = exporter, outbox, packager(signal, resource)

    def add(self, items: Sequence[Any], charge: Charge | None) -> None:
        for batch in cut(items, _FOLDER_BATCH):
            size = len(batch) * _POINT_BYTES
            self._outbox.put(partial(self._write, batch), items=len(batch), size=size, charge=charge)

    def _write(self, batch: Sequence[Any]) -> None:
        self._exporter.export(self._package(batch))


class PushChannel(Channel):
    """Gathers spans or points, since a request costs as much CPU as a hundred of them."""

    def __init__(self, link: Link, resource: Resource) -> None:
        super().__init__(signal := link.signal)
        self.name = link.name
        capacity, self._length = QUEUE[signal], BATCH[signal]
        if signal == "traces":
            capacity = max(int(number("OTEL_BSP_MAX_QUEUE_SIZE", capacity)), 1)
            self._length = min(max(int(number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", self._length)), 1), capacity)
        self.outbox = Outbox(f"{signal} to {link.name}", capacity)
        weigh: Any = batches.weigh_spans if signal == "traces" else batches.weigh_points
        self._courier = Courier(link, packager(signal, resource), weigh, self.outbox.pause)
        self._timeline = Timeline() if signal == "metrics" and isinstance(link, OtlpLink) else None
        self._items: list[Any] = []
        self._cost = _MOST_COST[signal] // 2  # Of one item, in nanoseconds.

    @property
    def delivered(self) -> bool:  # type: ignore[override]
        return self._courier.delivered

    @property
    def dropped(self) -> int:  # type: ignore[override]
        return self.outbox.dropped

    @property
    def failed(self) -> bool:  # type: ignore[override]
        return self._courier.unwanted or self.dropped > 0

    def add(self, items: Sequence[Any], charge: Charge | None) -> None:
        if charge is not None:
            charge(len(items) * self._cost)  # Now, since the budget decides many times before they are sent.
        if self._timeline is None:
            self._items += items
        else:
            self._timeline.add(items)
        if len(self._timeline or self._items) >= self._length:
            self._post()

    def send(self) -> None:
        super().send()
        self._post()

    def hurry(self, deadline: float) -> None:
        self.outbox.put(self._courier.link.close, items=0)
        self.outbox.hurry(deadline)

    def close(self, deadline: float) -> None:
        if not self.outbox.close(deadline) and self._courier.trouble is None:
            self._courier.complain(Answer(Cause.SILENCE))
        if self._timeline is not None and self.delivered:
            # A query for the present finds no point that was moved ahead of it.
            ahead = self._timeline.lead / 1e9 - (time.monotonic() - self._sent)
            time.sleep(max(min(ahead, deadline - time.monotonic()), 0))

    def _post(self) -> None:
        items, self._items = self._items if self._timeline is None else self._timeline.take(), []
        for batch in cut(items, self._length):
            self.outbox.put(partial(self._deliver, batch), items=len(batch))

    def _deliver(self, batch: Sequence[Any]) -> None:
        started = time.thread_time_ns()
        lost = self._courier.deliver(batch)
        self._cost = min((time.thread_time_ns() - started) // len(batch), _MOST_COST[self.signal])
        if lost and not self._courier.unwanted:
            self.outbox.count_dropped(lost)


class ScrapeChannel(Channel):
    """Keeps each series' latest point. `refresh` brings in what has happened since the last scrape."""

    def __init__(self, rank: int, resource: Resource, refresh: Callable[[], None]) -> None:
        from otel_ml.telemetry.sending.scrape import Server

        super().__init__("metrics")
        self._resource, self._refresh = resource, refresh
        self._latest: dict[int, Any] = {}
        self._asked = False
        host, port = variables.scrape_address(rank)
        self.name = f"/metrics on {host}:{port}"
        try:
            self._server = Server(host, port, self._page)
        except (OSError, OverflowError) as error:
            raise variables.Misconfigured(
                f"{self.name} cannot be served ({error}). Check OTEL_EXPORTER_PROMETHEUS_HOST and _PORT"
            ) from None

    def add(self, items: Sequence[Any], charge: Charge | None) -> None:
        self._latest.update((id(item[1].attributes), item) for item in items)

    def due(self) -> bool:
        return self._asked

    def send(self) -> None:
        self._asked = False

    def close(self, deadline: float) -> None:
        self._server.close()
        self.failed = not self.delivered

    def _page(self, open_metrics: bool) -> str:
        self._asked = self.delivered = True
        self._refresh()
        points = list(self._latest.values())
        return exposition.render(self._resource.attributes, points, open_metrics=open_metrics)
