"""Keep one rank's part of a run folder within its size, by deleting its oldest segments.

A rank's children count with it, and any of them may delete what another left: a server replaces its workers.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol

from otel_ml._faults import warn_once
from otel_ml.store import components, folding, layout
from otel_ml.store.attempts import Member
from otel_ml.store.incidents import size

DEFAULT_BYTES = 4 * 10**9  # For each rank.
_PIECES = 64  # A segment, and what is written between two looks, is so small a part of the whole.
_FULL, _PRUNED = 0.85, 0.75  # The rest is for what other processes write before their next look.
_KEPT_FOR_TELEMETRY = 0.2  # So that old steps cannot crowd out every new span.
_MOST_FOR_EVENTS = 0.4
_MOST_FOR_TOTALS, _MOST_TOTALS = 0.1, 1000  # Of components: a part of the whole, and a number of files.
_TELEMETRY = ("spans", "metrics")


class Prunable(folding.Foldable, Protocol):
    path: str

    def dated(self, directory: str, prefix: str) -> Iterator[tuple[str, int, float]]:
        """The name from `directory`, size and time of each file in its folders that begin with `prefix`."""


class _Segment(NamedTuple):
    time: float
    number: int
    name: str
    size: int


class Quota:
    """Event files have an index, and are never deleted. Those with raw tensors do not count."""

    def __init__(self, member: Member) -> None:
        self.pruned = 0
        self._ranks = member.num_workers
        self._rank = layout.host_of(member.worker) or member.worker
        self._events = self._raw = 0
        self.resize(None)

    def resize(self, folder_bytes: int | None) -> None:
        self.limit = DEFAULT_BYTES if folder_bytes is None else folder_bytes // self._ranks
        self.piece = max(self.limit // _PIECES, 1)
        # Children that each write little must still take their turns to look.
        self._unseen = int.from_bytes(os.urandom(8), "big") % self.piece

    def count(self, written: int) -> None:
        self._unseen += written

    def admit_events(self, written: int, *, raw: bool) -> None:
        """Raises OSError if there is no room."""
        if raw:
            self._raw += written
            if self._raw > self.limit:
                what = f"raw tensors have taken the run folder past max_folder_size ({self._shown})"
                warn_once("raw past the limit", f"{what}. You asked for them, so all are kept")
        elif self._events + written > _MOST_FOR_EVENTS * self.limit:
            raise OSError(
                f"event files have used their part of max_folder_size ({self._shown}), so no more are added. "
                "Steps, scalars and summaries are still recorded"
            )
        else:
            self._events += written
            self.count(written)

    def enforce(self, folder: Prunable) -> None:
        if self._unseen < self.piece:
            return
        self._unseen = 0
        total, telemetry, rest, totals = self._survey(folder)
        if len(totals) > _MOST_TOTALS or sum(each.size for each in totals) > _MOST_FOR_TOTALS * self.limit:
            folding.fold(folder, self._rank, {each.name: each.time for each in totals})
            total, telemetry, rest, _ = self._survey(folder)
        in_telemetry = sum(each.size for each in telemetry)
        if total <= _FULL * self.limit:
            return
        while total > _PRUNED * self.limit and (telemetry or rest):
            if telemetry and (in_telemetry > _KEPT_FOR_TELEMETRY * self.limit or not rest):
                oldest = telemetry.pop()
                in_telemetry -= oldest.size
                self._say("spans and metrics")
            else:
                oldest = rest.pop()
                self._say("steps, summaries and notes")
            total -= oldest.size
            with suppress(FileNotFoundError):  # Another process was quicker.
                folder.remove(f"{layout.WORKERS}/{oldest.name}")
                self.pruned += oldest.size

    def _survey(self, folder: Prunable) -> tuple[int, list[_Segment], list[_Segment], list[_Segment]]:
        """The bytes of all files; spans and metrics, and other segments, oldest last; components' totals."""
        total, telemetry, rest, totals = self._events, list[_Segment](), list[_Segment](), list[_Segment]()
        for name, length, time in folder.dated(layout.WORKERS, self._rank):
            worker = name.partition("/")[0]
            if self._rank in (worker, layout.host_of(worker)):
                total += length
                if match := layout.SEGMENT_FILE.fullmatch(name):
                    segments = telemetry if match[2] in _TELEMETRY else rest
                    segments.append(_Segment(time, int(match[3]), name, length))
                elif components.FILE.fullmatch(name):
                    totals.append(_Segment(time, 0, name, length))
        return total, sorted(telemetry, reverse=True), sorted(rest, reverse=True), totals

    def _say(self, what: str) -> None:
        message = f"the run folder has reached max_folder_size ({self._shown}); its oldest {what} are deleted"
        warn_once(("pruned", what), message)

    @property
    def _shown(self) -> str:
        return f"{size(self.limit)} a rank"
