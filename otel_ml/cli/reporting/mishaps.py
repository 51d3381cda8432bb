"""What befell a run beside what the rules found: how it ended, and what it lost."""

from __future__ import annotations

from typing import NamedTuple

from otel_ml._text import counted
from otel_ml.cli.contents import Contents
from otel_ml.store.incidents import Incidents, describe_dropped, describe_failure

_MOST_WORKERS, _MOST_FILES = 4, 3


class Mishaps(NamedTuple):
    sentences: list[str]
    crashed: bool


def gather(contents: Contents, is_empty: bool) -> Mishaps:
    """Call it last: damage is known only once all has been read."""
    failures, losses = [], []
    for worker in contents.workers:
        incidents, who = Incidents(), worker if len(contents.workers) > 1 else "It"
        for note in contents.run.notes(None, worker):
            incidents.add(note)
        if (failure := incidents.failure) and not failure.data.get("handled"):
            was_stopped = failure.data.get("cause") in ("signal", "interrupt")
            failures.append((was_stopped, failure.time, f"{who} ended with {describe_failure(failure)}"))
        if phrases := describe_dropped(incidents.dropped):
            losses.append(f"{who} lost telemetry: {'; '.join(phrases)}.")
    # The first to fail comes first: a launcher stops the others for it.
    sentences = [*_first_few([text for *_, text in sorted(failures)]), *_first_few(losses)]
    if is_empty:
        sentences.append("Nothing was recorded." if contents.finished else "Nothing is recorded yet.")
    if damaged := contents.run.damaged_files():
        names = ", ".join(damaged[:_MOST_FILES] + ["..."] * (len(damaged) > _MOST_FILES))
        sentences.append(f"Of {counted(len(damaged), 'damaged file')}, only what is whole was read: {names}")
    return Mishaps(sentences, crashed=any(not was_stopped for was_stopped, *_ in failures))


def _first_few(sentences: list[str]) -> list[str]:
    more = len(sentences) - _MOST_WORKERS
    return sentences[:_MOST_WORKERS] + [f"So did {counted(more, 'more worker')}."] * (more > 0)
