"""How a run ended, where it stalled, and what it lost."""

from __future__ import annotations

from collections import Counter
from typing import Any

from otel_ml._text import counted, percent
from otel_ml.cli import layout
from otel_ml.cli.contents import Contents
from otel_ml.cli.incidents import ByWorker, by_worker, failures
from otel_ml.store.incidents import (
    describe_dropped,
    describe_failure,
    describe_stall,
    number,
    size,
)
from otel_ml.store.notes import Note

_NEARLY_FULL = 0.9


def sections(contents: Contents, limit: int | None) -> list[list[str]]:
    found = by_worker(contents)
    lost = describe_dropped(_dropped(found))
    ends = [(worker, describe_failure(note)) for worker, note in failures(found).items()]
    stalls = [(worker, describe_stall(note), found[worker].stalls) for worker, note in _stalls(found).items()]
    named = len(contents.workers) > 1
    return [
        _section("How it ended", ends + ([] if contents.finished else _near_the_limit(found)), named, limit),
        _section("Stalls", [(worker, text + _among(count)) for worker, text, count in stalls], named, limit),
        _section("Dropped", [("", text) for text in lost], False, None),
    ]


def as_json(contents: Contents) -> dict[str, Any]:
    found = by_worker(contents)
    return {
        "failures": _listed(failures(found)),
        "stalls": _listed(_stalls(found)),
        "dropped": _dropped(found),
    }


def _stalls(found: ByWorker) -> dict[str, Note]:
    """Those at fault come before those that wait for them."""
    stalled = {worker: each.stall for worker, each in found.items() if each.stall is not None}
    waits = {worker: note.data.get("waiting") for worker, note in stalled.items()}
    return dict(sorted(stalled.items(), key=lambda item: (waits[item[0]] is not False, bool(waits[item[0]]))))


def _dropped(found: ByWorker) -> dict[str, int]:
    totals = Counter[str]()
    for each in found.values():
        totals.update({key: int(number(each.dropped, key)) for key in each.dropped})
    return dict(+totals)


def _near_the_limit(found: ByWorker) -> list[tuple[str, str]]:
    """The kernel ends a process that is out of memory without a word."""
    lines = []
    for worker, each in found.items():
        data = each.memory.data if each.memory is not None and each.failure is None else {}
        resident, most = number(data, "resident"), number(data, "limit")
        if most and resident > _NEARLY_FULL * most:
            held = f"last seen with {size(resident)} resident, {percent(resident / most)} of its limit"
            lines.append((worker, f"{held}: if it has stopped, it likely ran out of memory"))
    return lines


def _section(title: str, entries: list[tuple[str, str]], named: bool, limit: int | None) -> list[str]:
    """Workers of which the same is said share a paragraph."""
    workers: dict[str, list[str]] = {}
    for worker, text in entries:
        workers.setdefault(text, []).append(worker)
    shown, note = layout.cut(list(workers), limit)
    lines = [title] if entries else []
    for text in shown:
        lines += layout.paragraph(f"{layout.first_few(workers[text])}:") if named else []
        lines += layout.paragraph(text, layout.INDENT * (1 + named))
    return lines + note


def _among(count: int) -> str:
    return f" ({counted(count, 'stall')} ended in all)" if count > 1 else ""


def _listed(notes: dict[str, Note]) -> list[dict[str, Any]]:
    return [
        {**note.data, "worker": worker, "mode": note.mode, "step": note.step}
        for worker, note in notes.items()
    ]
