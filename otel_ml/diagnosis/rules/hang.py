"""A step that does not end, and the rank that the others wait for."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from otel_ml._text import duration
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import DATA, OTHER, TRAIN
from otel_ml.diagnosis.phrases import listed
from otel_ml.store.notes import FAILURE, STALL, Note
from otel_ml.store.table import StepBlock

if TYPE_CHECKING:
    from otel_ml.store.run import Run

_ADVICE = {DATA: "Look at the loader: a dead worker, storage that does not answer, or a lock held at a fork."}
_BREAK = 10**9  # Nanoseconds between two steps that are of different rounds.
_AT_THAT_LINE = "Look at what that line waits for."
_MISMATCH = "Check that every rank makes the same collective calls, and has the same number of batches."


class Hang(BuiltIn):
    """The recorder's watchdog sees the stall. A rank that only waits has no finding of its own."""

    id = "hang"
    needs = "timed steps"

    seconds = 0.0  # Beyond what the watchdog asks.

    def __init__(self) -> None:
        self.stall: Note | None = None  # The latest word on the longest, or on the one that never ended.
        self.resumed = False
        self.excuse: Note | None = None
        self.was_excused = False
        self.failure: Note | None = None
        self.last: tuple[int, str, int] = (0, TRAIN, -1)  # The latest step's start, mode and number.
        self._open: Note | None = None
        self._aside: deque[tuple[int, int]] = deque(maxlen=1024)  # When it evaluated or predicted.

    def on_steps(self, block: StepBlock) -> None:
        if len(block.steps) and block.starts[-1]:
            self.has_data = True
            self.last = max(self.last, (int(block.starts[-1]), block.mode.name.lower(), int(block.steps[-1])))
            if block.mode is not ModeKeys.TRAIN:
                self._note_aside(block)

    def _note_aside(self, block: StepBlock) -> None:
        starts, ends = block.starts, block.starts + block.durations
        breaks = np.flatnonzero(starts[1:] - ends[:-1] > _BREAK)
        for start, end in zip(
            starts[np.r_[0, breaks + 1]].tolist(), ends[np.r_[breaks, -1]].tolist(), strict=True
        ):
            goes_on = self._aside and start - self._aside[-1][1] <= _BREAK
            self._aside.append((self._aside.pop()[0] if goes_on else start, end))

    def on_note(self, note: Note) -> None:
        if note.kind == FAILURE:
            self.failure = note
        if note.kind != STALL:
            return
        self.has_data = True
        state = note.data.get("state")
        self.excuse = note if state == "excused" else None
        self.was_excused |= state == "excused"
        if state == "stalled":
            self._open = note
        elif state == "resumed" and self._open is not None:
            note = self._open._replace(
                time=note.time, data={**self._open.data, "seconds": note.data["seconds"]}
            )
            self._open = None
        else:
            return
        if note.data["seconds"] >= self.seconds:
            self.stall, self.resumed = note, state == "resumed"
            self.withdraw()
            if note.data.get("waiting") is False:
                self._say(note, self.resumed, str(note.data.get("phase") or OTHER), "The program")

    def has_an_alibi(self, wait: Note) -> bool:
        """It was at something known, or it took steps meanwhile, as a rank does that evaluates alone."""
        lasted = wait.data["seconds"] * 1e9
        since = wait.time - lasted
        return self.was_excused or any(
            since + lasted / 4 < end and start < since + lasted * 3 / 4 for start, end in self._aside
        )

    def compare(self, ranks: Mapping[str, Hang], run: Run) -> None:
        stalls = {worker: each.stall for worker, each in ranks.items() if each.stall is not None}
        if not stalls:
            return
        latest = max(stalls.values(), key=lambda note: note.time)
        begun = latest.time - latest.data["seconds"] * 2e9
        stalls = {worker: note for worker, note in stalls.items() if note.time >= begun}
        resumed = all(ranks[worker].resumed for worker in stalls)
        silent = [worker for worker in ranks if worker not in stalls]
        busy = [worker for worker, note in stalls.items() if note.data.get("waiting") is False]
        unsure = [worker for worker, note in stalls.items() if note.data.get("waiting") is None]
        if busy or not silent:
            # Of ranks that all seem to wait, the one that is behind or elsewhere is the likeliest.
            places = [note.data.get("where") for note in stalls.values()]
            worker = min(
                busy or unsure or stalls,
                key=lambda each: (stalls[each].step or 0, places.count(stalls[each].data.get("where"))),
            )
            others = [each for each in stalls if each not in (busy or [worker])]
            self._say(
                stalls[worker], resumed, [worker, *(each for each in busy if each != worker)], worker, others
            )
        elif not resumed or (len(silent) == 1 and not ranks[silent[0]].has_an_alibi(latest)):
            self._blame_silent(ranks, silent, stalls, resumed)

    def _blame_silent(
        self, ranks: Mapping[str, Hang], silent: list[str], stalls: Mapping[str, Note], resumed: bool
    ) -> None:
        worker = min(
            silent,
            key=lambda each: (ranks[each].failure is None, ranks[each].excuse is None, ranks[each].last),
        )
        rank, longest = ranks[worker], max(stalls.values(), key=lambda note: note.data["seconds"])
        advice = (
            f"Look at {worker}'s own log: it may have been killed, or have left the loop early. {_MISMATCH}"
        )
        if rank.failure is not None and not resumed and rank.failure.time < longest.time:
            what = f"had ended on {rank.failure.data.get('error')}"
        elif rank.excuse is not None:
            what = f"was at {rank.excuse.data.get('where')} ({rank.excuse.data.get('excuse')})"
            advice = f"If that is not meant to take so long, look at that line. {_MISMATCH}"
        elif resumed:
            what = "gave no sign meanwhile"
        elif rank.has_an_alibi(longest) and rank.last[1] != TRAIN:
            what = f"went on with {rank.last[1]} steps, up to step {rank.last[2]:,}"
        else:
            _, mode, step = rank.last
            what = f"recorded nothing after {mode} step {step:,}" if step >= 0 else "recorded no step"
        seconds = longest.data["seconds"]
        evidence = (
            f"{listed(list(stalls))} waited {'' if resumed else 'at least '}{duration(seconds)} at step "
            f"{longest.step or 0:,} for {worker}, which {what}."
        )
        step, mode = longest.step or 0, longest.mode or TRAIN
        self.conclude(step, worker, evidence, advice, {"seconds": seconds}, mode=mode, worker=worker)

    def _say(
        self, note: Note, resumed: bool, subject: str | list[str], who: str, waiting: list[str] | None = None
    ) -> None:
        data, step = note.data, note.step or 0
        evidence = f"{who} made no progress for {'' if resumed else 'at least '}{duration(data['seconds'])}"
        evidence += f" at step {step:,}, in the phase {data.get('phase') or OTHER}"
        evidence += f", at {data['where']}." if data.get("where") else "."
        evidence += f" A step usually takes {duration(data['usual'])}." if data.get("usual") else ""
        evidence += f" {listed(waiting)} waited for it." if waiting else ""
        evidence += " Then it went on." if resumed else ""
        advice = (
            _ADVICE.get(data.get("phase", ""), _AT_THAT_LINE) if data.get("waiting") is False else _MISMATCH
        )
        worker = self.context.worker if waiting is None else who
        numbers = {"seconds": data["seconds"]}
        self.conclude(step, subject, evidence, advice, numbers, mode=note.mode or TRAIN, worker=worker)
