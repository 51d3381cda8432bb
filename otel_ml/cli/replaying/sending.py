"""Send a whole run, worker by worker, on the calling thread."""

from __future__ import annotations

import hashlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, Resource

from otel_ml._faults import warn_once
from otel_ml.cli.contents import Contents
from otel_ml.cli.replaying import decoding, rebuilding
from otel_ml.settings import resolve
from otel_ml.store.folder import open_folder
from otel_ml.store.stored_attempt import Attempt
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
        self._contents = contents
        self._stored = Attempt(open_folder(contents.run.path), (None, None))
        self._stored.streams.refresh()
        self.sent: Counter[Signal] = Counter()
        self.failed: set[Signal] = set()

    def size(self, signal: Signal) -> int:
        """In bytes of stored lines, or for smdebug's runs in saved steps."""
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
        return size or (len(rebuilding.entries(self._stored, worker)) if signal == "metrics" else 0)

    def _send_spans(self, courier: Courier, worker: str, advance: Advance) -> None:
        gathered: list[Any] = []
        for spans in self._lines(worker, "spans", decoding.spans, advance):
            gathered += spans
            if len(gathered) >= BATCH["traces"]:
                self._deliver(courier, gathered)
                gathered = []
        self._deliver(courier, gathered)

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
        if self._stored.streams.segments(worker, "metrics"):
            for groups in self._lines(worker, "metrics", decoding.Points().decode, advance):
                yield from groups
            return
        run = self._contents.run
        numbered = re.fullmatch(r"worker_(\d{1,9})", worker)
        rank = int(numbered[1]) if numbered else self._contents.workers.index(worker)
        # Folders of one name are common, and the same folder must land in the same series each time.
        first = next(map(self._stored.written_at, rebuilding.entries(self._stored, worker)), None)
        mark = hashlib.blake2b(repr(first).encode(), digest_size=3).hexdigest()
        service = {} if variables.text("OTEL_SERVICE_NAME") else {SERVICE_NAME: "smdebug"}
        ours = {names.RUN_ID: run.run_id, names.RANK: rank, INSTANCE: f"{run.run_id}-{mark}-{worker}"}
        resource = Resource.create({**service, **ours})  # type: ignore[dict-item]
        for points in rebuilding.steps(self._contents, self._stored, worker, rank, resolve({}).max_series):
            yield resource, points
            advance(1)

    def _lines(
        self, worker: str, stream: str, decode: Callable[[Any], Any], advance: Advance
    ) -> Iterator[Any]:
        for document in self._stored.streams.documents(worker, stream, advance):
            try:
                decoded = decode(document)
            except decoding.MALFORMED as error:
                warn_once((worker, stream), f"a damaged line of {worker}'s {stream} is left out: {error!r}")
            else:
                yield decoded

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
