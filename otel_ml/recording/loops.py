"""The loops of one run: one for each thread, and one inside each step that is marked by hand."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from otel_ml.recording import undecided
from otel_ml.recording.deferral import Deferral, Reader
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Habits
from otel_ml.recording.recorder import Activity, Recorder
from otel_ml.telemetry.stamps import OTHER, PHASE_NAMES
from otel_ml.telemetry.step import Step


class _EndsDeferral:
    """Answers while a thread has no `loop` of its own. So nobody can get at a loop that is behind."""

    def __get__(self, thread: Any, kind: object) -> Loop:
        deferral = thread.deferral
        thread.loop, thread.deferral = deferral.loop, None
        deferral.end()
        return deferral.loop  # type: ignore[no-any-return]


class _PerThread(threading.local):
    loop: Loop | None = _EndsDeferral()  # type: ignore[assignment]

    def __init__(self) -> None:
        self.loop = None
        self.deferral: Deferral | None = None


class Loops:
    def __init__(self, recorder: Recorder) -> None:
        self.habits = Habits()
        self.thread = _PerThread()
        self._recorder = recorder
        self._all: dict[threading.Thread, Loop] = {}
        self._deferrals: dict[Loop, Deferral] = {}

    def of_thread(self) -> Loop:
        loop = self.thread.loop
        if loop is None:
            self._recorder.wake()
            self.flush(only_dead=True)  # A server may start a thread for each request.
            loop = self.thread.loop = self._all[threading.current_thread()] = Loop(
                self._recorder, self.habits
            )
        return loop

    def defer(self, loop: Loop, read: Reader, on_end: Callable[[], None]) -> Deferral:
        """For the calling thread's loop, until somebody asks for that."""
        deferral = self.thread.deferral = self._deferrals[loop] = Deferral(loop, read, on_end)
        del self.thread.loop
        return deferral

    def catch_up(self) -> None:
        for deferral in list(self._deferrals.values()):
            if deferral.tape:
                deferral.catch_up()

    def undecided(self) -> list[Step]:
        return undecided.in_loops(self._recorder, list(self._all.values()))

    def activity(self) -> Activity | None:
        self.catch_up()
        if (leader := self.leading()[1]) is None:
            return None
        last_end = max((loop.last_end for loop in list(self._all.values())), default=0)
        return Activity(PHASE_NAMES[phase] if (phase := leader.phase) else OTHER, last_end)

    def leading(self) -> tuple[int | None, Loop | None]:
        """The loop that did something last, rather than one that only fetches for it; and its thread."""
        busy = [(thread, loop) for thread, loop in list(self._all.items()) if loop.latest or loop.phase]
        if not busy:
            return None, None
        thread, loop = max(busy, key=lambda each: (each[1].boundaries > 0, getattr(each[1].latest, "end", 0)))
        return thread.ident, loop

    def forget(self) -> None:
        """Drop what is undecided."""
        self._all.clear()

    def flush(self, *, only_dead: bool = False) -> None:
        for thread in list(self._all):
            if not (only_dead and thread.is_alive()) and (loop := self._all.pop(thread, None)) is not None:
                if (deferral := self._deferrals.pop(loop, None)) is not None:
                    deferral.end()
                loop.flush()
                if loop.doorway is not None:
                    loop.doorway.leave()
