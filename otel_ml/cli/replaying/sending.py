"""Send a whole run, worker by worker, on the calling thread."""

from __future__ import annotations

import hashlib
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, Resource

from otel_ml.cli.contents import Contents
from otel_ml.cli.replaying import decoding, rebuilding
from otel_ml.settings import resolve
from otel_ml.store.layout import host_of
from otel_ml.store.stored_steps import StepCursor
from otel_ml.store.table import StepBlock
from otel_ml.telemetry import names
from otel_ml.telemetry.resource import INSTANCE
from otel_ml.telemetry.sending import batches, variables
from otel_ml.telemetry.sending.channels import BATCH, cut
from otel_ml.telemetry.sending.courier import Courier
from otel_ml.telemetry.sending.stock import Link
from otel_ml.telemetry.sending.timeline import Timeline
from otel_ml.telemetry.sending.variables import Signal

_STREAMS = {"traces": "spans", "metrics": "metrics"}
_FIRST_PATIENCE, _PATIENCE = 4.0, 60.0  # Seconds of retries: somebody is waiting, and may have mistyped.

Advance = Callable[[int], None]  # Is told how much more of `Replay.size` is done.


class _GiveUp(Exception):
    """More requests would fare no better."""


class Replay:
    def __init__(self, contents: Contents) -> None:
        self._contents, self._stored = contents, contents.stored
        self.sent: Counter[Signal] = Counter()
        self.failed: set[Signal] = set()

    def size(self, signal: Signal) -> int:
        """In bytes of stored lines, or where there are none, in what is rebuilt."""
        return sum(self._size(signal, worker) for worker in self._contents.workers)

    def send(self, link: Link, progress: Callable[[float], None]) -> None:
        """`progress` is told what share of the signal has been read."""
        signal, size, done = link.signal, self.size(link.signal), 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            progress(done / max(size, 1))

        weigh: Callable[[Any], int] = batches.weigh_spans if signal == "traces" else batches.weigh_points
        courier = Courier(link, tuple, weigh, _pause)
        try:
            for worker in self._contents.workers:
                if signal == "traces":
                    self._send_spans(courier, worker, advance)
                else:
                    self._send_points(courier, worker, advance)
        except _GiveUp:
            pass
        finally:
            link.close()

    def _size(self, signal: Signal, worker: str) -> int:
        size = sum(self._stored.streams.segments(worker, _STREAMS[signal]).values())
        if signal == "traces":
            return size or len(self._undecided(worker))
        return size or len(rebuilding.entries(self._stored, worker))

    def _send_spans(self, courier: Courier, worker: str, advance: Advance) -> None:
        gathered: list[Any] = []
        resource = None
        for spans in self._stored.streams.documents(worker, "spans", decoding.spans, advance):
            gathered += spans
            resource = spans[-1].resource if spans else resource
            if len(gathered) >= BATCH["traces"]:
                self._deliver(courier, gathered)
                gathered = []
        if held := self._undecided(worker):
            resource = resource or Resource.create(self._identity(worker))
            gathered += rebuilding.undecided_spans(held, worker, self._identity(worker), resource)
        self._deliver(courier, gathered)

    def _undecided(self, worker: str) -> list[StepBlock]:
        if not self._stored.streams.undecided(worker):
            return []
        cursor = StepCursor(self._stored.streams, worker)
        deque(cursor.read(), maxlen=0)
        return cursor.undecided()

    def _identity(self, worker: str) -> dict[str, Any]:
        numbered = re.fullmatch(r"worker_(\d{1,9})", host_of(worker) or worker)
        rank = int(numbered[1]) if numbered else self._contents.workers.index(worker)
        return {names.RUN_ID: self._contents.run.run_id, names.RANK: rank}

    def _send_points(self, courier: Courier, worker: str, advance: Advance) -> None:
        timelines: dict[int, tuple[Resource, Timeline]] = {}

        def flush(resource: Resource, timeline: Timeline) -> None:
            courier.package = partial(batches.metrics_data, resource)
            self._deliver(courier, timeline.take())

        for resource, points in self._points(worker, advance):
            _, timeline = timelines.setdefault(id(resource), (resource, Timeline()))
            timeline.add(points)
            if len(timeline) >= BATCH["metrics"]:
                flush(resource, timeline)
        for each in timelines.values():
            flush(*each)

    def _points(self, worker: str, advance: Advance) -> Iterator[tuple[Resource, Sequence[Any]]]:
        streams = self._stored.streams
        if streams.segments(worker, "metrics"):
            for groups in streams.documents(worker, "metrics", decoding.Points().decode, advance):
                yield from groups
            return
        # Folders of one name are common, and the same folder must land in the same series each time.
        first = next(map(self._stored.written_at, rebuilding.entries(self._stored, worker)), None)
        mark = hashlib.blake2b(repr(first).encode(), digest_size=3).hexdigest()
        service = {} if variables.text("OTEL_SERVICE_NAME") else {SERVICE_NAME: "smdebug"}
        identity, instance = self._identity(worker), f"{self._contents.run.run_id}-{mark}-{worker}"
        resource = Resource.create({**service, **identity, INSTANCE: instance})
        for points in rebuilding.steps(self._contents, worker, identity, resolve({}).max_series):
            yield resource, points
            advance(1)

    def _deliver(self, courier: Courier, items: Sequence[Any]) -> None:
        signal = courier.link.signal
        for batch in cut(items, BATCH[signal]):
            courier.patience = _PATIENCE if courier.delivered else _FIRST_PATIENCE
            lost = courier.deliver(batch)
            self.sent[signal] += len(batch) - lost
            if lost and not courier.unwanted:
                self.failed.add(signal)
            if lost and courier.trouble and courier.trouble.cause and not courier.trouble.cause.about_data:
                raise _GiveUp


def _pause(seconds: float) -> bool:
    time.sleep(seconds)
    return True
