"""What befell a run beside what the rules found: how it ended, and what it lost."""

from __future__ import annotations

from typing import NamedTuple

from otel_ml._text import counted
from otel_ml.cli import incidents
from otel_ml.cli.contents import Contents
from otel_ml.store.incidents import describe_dropped, describe_failure

_MOST_WORKERS, _MOST_FILES = 4, 3


class Mishaps(NamedTuple):
    sentences: list[str]
    crashed: bool


def gather(contents: Contents, is_empty: bool) -> Mishaps:
    """Call it last: damage is known only once all has been read."""
    found = incidents.by_worker(contents)
    who = {worker: worker if len(found) > 1 else "It" for worker in found}
    failures = {
        each: note for each, note in incidents.failures(found).items() if not note.data.get("handled")
    }
    ends = [f"{who[worker]} ended with {describe_failure(note)}" for worker, note in failures.items()]
    losses = [
        f"{who[worker]} lost telemetry: {'; '.join(phrases)}."
        for worker, each in found.items()
        if (phrases := describe_dropped(each.dropped))
    ]
    sentences = [*_first_few(ends), *_first_few(losses)]
    if is_empty:
        sentences.append("Nothing was recorded." if contents.finished else "Nothing is recorded yet.")
    if damaged := contents.run.damaged_files():
        names = ", ".join(damaged[:_MOST_FILES] + ["..."] * (len(damaged) > _MOST_FILES))
        sentences.append(f"Of {counted(len(damaged), 'damaged file')}, only what is whole was read: {names}")
    return Mishaps(sentences, crashed=not all(map(incidents.was_stopped, failures.values())))


def _first_few(sentences: list[str]) -> list[str]:
    more = len(sentences) - _MOST_WORKERS
    return sentences[:_MOST_WORKERS] + [f"So did {counted(more, 'more worker')}."] * (more > 0)
