"""Tell a step that is stuck from one that is merely long, and say so while it is stuck."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from otel_ml import _faults
from otel_ml.recording.position import Position, locate
from otel_ml.recording.stacks import Stack
from otel_ml.store.incidents import describe_stall
from otel_ml.store.notes import STALL, Note
from otel_ml.telemetry.stamps import DATA, OTHER, PHASE_NAMES, WAIT, now
from otel_ml.telemetry.step import PREDICT, TRAIN

if TYPE_CHECKING:
    from otel_ml.recording.flight import FlightRecorder
    from otel_ml.recording.run import Run

USUAL_STEPS = 10  # A stall is at least so many steps long, and twice any that the program got over.
# In multiples of the limit: how long mere work excuses, and how long a known kind of work does while idle.
WORKING, KNOWN = 6, 60
_BUSY = 0.05  # Of one core.
_MAX_WARNINGS, _FRAMES_SHOWN = 5, 8

_AWAY, _DEBUGGER, _FIRST, _WORKING = "outside the loop", "debugger", "first step", "working"
_DATA, _WAIT = PHASE_NAMES[DATA], PHASE_NAMES[WAIT]
_NAMED = {
    "evaluation": re.compile(r"(\b|_)(eval|val(id(at(e|ion))?)?(\b|_)|test(ing)?(\b|_))", re.I),
    "checkpoint": re.compile(r"checkpoint|ckpt|(\b|_)save(\b|_)", re.I),
    "compiling": re.compile(r"compil|warm_?up", re.I),
}


@dataclass
class _Pause:
    """A time without progress."""

    moved: int
    phase: str
    seconds: float  # That we have watched: a process that was suspended was not stalled.
    cpu: float
    idle: float = math.inf  # Seconds since the process last used the CPU.
    next_note: float = 0.0
    state: str = ""
    told: Note | None = None
    warned: bool = False
    typical: bool = True  # It may come again.


class Stalls:
    def __init__(self, run: Run, flight: FlightRecorder) -> None:
        self._run, self._recorder, self._flight = run, run.recorder, flight
        self.least = run.recorder.options.settings.stall_timeout
        self._identity = run.recorder.options.origin.identity()
        self._pause: _Pause | None = None
        self._longest: dict[str, float] = {}
        self._warnings = 0

    def look(self, elapsed: float) -> None:
        """`elapsed` is the time since the last look."""
        last, pause = self._recorder.last, self._pause
        # A healthy run gets no further, and so pays nothing. Its last step may be one batch old.
        recent = last is not None and now() - last.end < self.least * 0.5e9
        position = None if recent else locate(self._run)
        if pause is not None and (position is None or position.moved != pause.moved):
            if self._recorder.pipeline.ended_on:
                return  # `close` decides.
            self._resume(pause)
            self._pause = pause = None
        if position is None:
            return
        if pause is None:
            seconds = min((now() - position.moved) / 1e9, self.least * 0.5 + elapsed)
            self._pause = _Pause(position.moved, position.phase, seconds, time.process_time())
            return
        cpu, pause.cpu = pause.cpu, time.process_time()
        pause.seconds += elapsed
        pause.idle = 0.0 if pause.cpu - cpu > _BUSY * elapsed else pause.idle + elapsed
        usual = self._recorder.pipeline.usual_seconds(position.mode)
        # The median is slow to follow a program whose steps have become longer.
        latest = (last.end - last.start) / 1e9 if last is not None and last.mode == position.mode else 0
        got_over = max(latest, self._longest.get(position.phase, 0))
        limit = max(self.least, USUAL_STEPS * (usual or 0), 2 * got_over)
        if pause.seconds >= limit:
            self._judge(pause, position, usual, limit, busy=pause.idle < limit / 2)

    def close(self) -> None:
        """The run may end before the next look. A step that fails ends too, but that is no recovery."""
        pause, self._pause = self._pause, None
        if pause is None or (told := pause.told) is None or (at := locate(self._run)) is None:
            return
        went_further = at.mode != told.mode or at.number > (told.step or 0) + 1
        if at.moved != pause.moved and (went_further or not self._recorder.pipeline.ended_on):
            self._resume(pause)

    def _judge(self, pause: _Pause, at: Position, usual: float | None, limit: float, *, busy: bool) -> None:
        stack, several = Stack.of_thread(at.thread), self._identity.world_size > 1
        waiting = several and (
            at.phase == _WAIT or stack.in_collective or (None if stack.may_wait else False)
        )
        first = usual is None or self._trains_anew()
        excuse = self._excuse(at, stack, first=first, busy=busy, waiting=bool(waiting))
        # A loader that took long to start will do so again with each epoch.
        pause.typical = excuse in (None, _WORKING) or (excuse == _FIRST and at.phase == _DATA)
        lapsed = pause.seconds >= limit * WORKING if excuse == _WORKING else pause.seconds >= limit * KNOWN
        if lapsed and excuse not in (_AWAY, _DEBUGGER) and (excuse == _WORKING or not busy):
            excuse = None
        state = "excused" if excuse else "stalled"
        if excuse and not several:
            return
        if pause.seconds >= pause.next_note or (state == "stalled" and pause.state != state):
            pause.next_note, pause.state = 2 * pause.seconds, state
            data = {"state": state, "seconds": round(pause.seconds, 2), "usual": usual, "phase": at.phase}
            data |= {"waiting": waiting, "excuse": excuse, **stack.described()}
            pause.told = Note(STALL, at.mode, at.number, time.time_ns(), data)
            # The many ranks that wait for one hold their peace, unless that one cannot speak.
            # Between epochs, one rank often evaluates or saves for all.
            patience = WORKING if at.step is not None or self._recorder.sites.in_loop(stack) else KNOWN
            if not (excuse or pause.warned) and (waiting is False or pause.seconds >= limit * patience):
                pause.warned = True
                self._warn(pause.told)
            self._flight.stalled(pause.told)

    def _trains_anew(self) -> bool:
        """An optimizer was made since the last step, as for the next model of a search."""
        last, updaters = self._recorder.last, self._run.loops.habits.updaters.copy()
        return last is not None and any(each.born > last.end and not each.updates for each in updaters)

    def _excuse(self, at: Position, stack: Stack, *, first: bool, busy: bool, waiting: bool) -> str | None:
        sites = self._recorder.sites
        # A server that waits for its next request looks like a loop that waits for its next batch.
        serving = at.mode == PREDICT and (
            not at.is_within_a_step or (at.step is not None and at.step.fetching)
        )
        if stack.at_prompt or not (
            waiting or (not serving and (at.is_within_a_step or sites.in_loop(stack)))
        ):
            return _AWAY
        if stack.in_debugger:
            return _DEBUGGER
        if first:
            return _FIRST
        if stack.compiling:
            return "compiling"
        if waiting:
            return None
        # An unmarked loader that has yet to give a batch may be an evaluation's.
        unnamed = at.phase == OTHER or (at.phase == _DATA and at.loop is not None)
        names = [at.phase, *(sites.detours(stack) if unnamed else ())]
        in_evaluation = at.mode != TRAIN and at.is_within_a_step  # Whose steps have their own usual time.
        for excuse, pattern in _NAMED.items():
            if any(map(pattern.search, names)) and not (in_evaluation and excuse == "evaluation"):
                return excuse
        return _WORKING if busy and at.phase == OTHER else None

    def _resume(self, pause: _Pause) -> None:
        if pause.typical:
            self._longest[pause.phase] = max(pause.seconds, self._longest.get(pause.phase, 0))
        if pause.told is not None:
            data: Mapping[str, Any] = {
                **pause.told.data,
                "state": "resumed",
                "seconds": round(pause.seconds, 2),
            }
            self._flight.resumed(pause.told._replace(data=data))

    def _warn(self, note: Note) -> None:
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            head = f"otel-ml: rank {self._identity.rank} is stalled: {describe_stall(note)}"
            lines = [head, *(f"    {frame}" for frame in note.data["stack"][-_FRAMES_SHOWN:])]
            _faults.logger.warning("%s", "\n".join(map(_faults.printable, lines)))
