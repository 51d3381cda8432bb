"""The notes about a bad day, in words. They come from a file, so no key is relied on to be there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from otel_ml import _text
from otel_ml.store.notes import DROPPED, FAILURE, MEMORY, STALL, Note

_LOSSES = {
    "traces": ("{} not delivered", "span"),
    "metrics": ("{} not delivered", "metric point"),
    "files": ("{} not written to the run folder", "record"),
    "raw": ("the raw tensors of {} not written", "step"),
    "series": ("{} over max_series", "name"),
}


class Incidents:
    """What one process's notes come to, in constant memory."""

    def __init__(self) -> None:
        self.failure: Note | None = None
        self.stall: Note | None = None  # The one that it never got over, or else its longest.
        self.stalls = 0
        self.memory: Note | None = None
        self.dropped: Mapping[str, Any] = {}
        self._longest: Note | None = None

    def add(self, note: Note) -> None:
        if note.kind == FAILURE:
            self.failure = note
        elif note.kind == MEMORY:
            self.memory = note
        elif note.kind == DROPPED:
            self.dropped = note.data
        elif note.kind == STALL and not note.data.get("excuse"):
            self._add_stall(note)

    def lines(self) -> list[tuple[str, str]]:
        """For the summary at exit, each with its label."""
        lines = [] if self.stall is None else [("stall", describe_stall(self.stall))]
        if self.failure is not None:
            lines.append(
                ("signal" if self.failure.data.get("handled") else "ended", describe_failure(self.failure))
            )
        return lines

    def _add_stall(self, note: Note) -> None:
        self.stall = note
        if note.data.get("state") == "resumed":
            if note.data.get("waiting") is False:  # A wait that ended was for another rank's own work.
                self.stalls += 1
                if not self._longest or number(note.data, "seconds") > number(self._longest.data, "seconds"):
                    self._longest = note
            self.stall = self._longest


def describe_failure(note: Note) -> str:
    """`ValueError in forward of train step 12, at train.py:40 in main: bad batch`."""
    data = note.data
    what = str(data.get("error"))
    if data.get("cause") == "memory":
        what = f"out of memory ({what}, with {size(number(data, 'resident'))} resident)"
    text = f"{what}{place(note)}"
    if data.get("handled"):
        return f"{text}, which the program handled"
    first_line = str(data.get("message") or "").strip().partition("\n")[0][:200]
    return f"{text}: {first_line}" if first_line else text


def describe_stall(note: Note) -> str:
    """`no progress for 40.0 s or more in data of train step 12, at train.py:9 in load`."""
    data, seconds = note.data, _text.duration(number(note.data, "seconds"))
    resumed = data.get("state") == "resumed"
    what = f"{'waited for other ranks' if data.get('waiting') else 'no progress'} for {seconds}"
    if data.get("phase") == "wait":
        note = note._replace(data={**data, "phase": None})
    return f"{what}{place(note)}; then it went on" if resumed else f"{what} or more{place(note)}"


def describe_dropped(counts: Mapping[str, Any]) -> list[str]:
    """A phrase for each kind of loss."""
    phrases = []
    for key, (form, noun) in _LOSSES.items():
        if count := int(number(counts, key)):
            phrases.append(form.format(_text.counted(count, noun)))
    if pruned := number(counts, "pruned"):
        phrases.append(f"the oldest {size(pruned)} deleted to stay within max_folder_size")
    return phrases


def place(note: Note) -> str:
    phase, where = note.data.get("phase"), note.data.get("where")
    step = f"{note.mode} step {note.step}" if note.mode and note.step is not None else ""
    within = " of ".join(filter(None, ("" if phase in (None, "other") else str(phase), step)))
    return (f" in {within}" if within else "") + (f", at {where}" if where else "")


def size(count: float) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{_text.number(count / unit)} {name}"


def number(data: Mapping[str, Any], key: str) -> float:
    """0 for what is no count."""
    value = data.get(key)
    return value if isinstance(value, int | float) and 0 <= value < 2**63 else 0
