"""Each worker's incidents, as `show` and `report` tell of them."""

from __future__ import annotations

from otel_ml.cli.contents import Contents
from otel_ml.store.incidents import Incidents
from otel_ml.store.layout import host_of
from otel_ml.store.notes import Note

ByWorker = dict[str, Incidents]


def by_worker(contents: Contents) -> ByWorker:
    found = {worker: Incidents() for worker in contents.workers}
    for worker, incidents in found.items():
        for note in contents.run.notes(worker=worker):
            incidents.add(note)
    return found


def failures(found: ByWorker) -> dict[str, Note]:
    """The first to fail comes first: a launcher stops the others for it."""
    failed = [
        (worker, each.failure)
        for worker, each in found.items()
        if each.failure is not None and not _was_dismissed(worker, each.failure)
    ]
    return dict(sorted(failed, key=lambda item: (was_stopped(item[1]), item[1].time)))


def was_stopped(failure: Note) -> bool:
    """From outside, rather than by an error of its own."""
    return failure.data.get("cause") in ("signal", "interrupt")


def _was_dismissed(worker: str, failure: Note) -> bool:
    """A signal is how a pool or a server ends its idle workers."""
    return host_of(worker) is not None and failure.step is None and failure.data.get("cause") == "signal"
