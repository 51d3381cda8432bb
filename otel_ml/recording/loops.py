"""The loops of one run: one for each thread, and one inside each step that is marked by hand."""

from __future__ import annotations

import threading

from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Habits
from otel_ml.recording.recorder import Activity, Recorder
from otel_ml.telemetry.stamps import OTHER, PHASE_NAMES


class _PerThread(threading.local):
    loop: Loop | None = None


class Loops:
    def __init__(self, recorder: Recorder) -> None:
        self.habits = Habits()
        self.thread = _PerThread()
        self._recorder = recorder
        self._all: dict[threading.Thread, Loop] = {}

    def of_thread(self) -> Loop:
        loop = self.thread.loop
        if loop is None:
            self._recorder.wake()
            self.flush(only_dead=True)  # A server may start a thread for each request.
            loop = self.thread.loop = self._all[threading.current_thread()] = Loop(
                self._recorder, self.habits
            )
        return loop

    def activity(self) -> Activity | None:
        """Of the loop that did something last, rather than of a thread that only fetches for it."""
        loops = [loop for loop in list(self._all.values()) if loop.latest is not None or loop.phase]
        if not loops:
            return None
        phase = max(loops, key=lambda loop: (loop.boundaries > 0, getattr(loop.latest, "end", 0))).phase
        return Activity(PHASE_NAMES[phase] if phase else OTHER, max(loop.last_end for loop in loops))

    def flush(self, *, only_dead: bool = False) -> None:
        for thread in list(self._all):
            if not (only_dead and thread.is_alive()) and (loop := self._all.pop(thread, None)) is not None:
                loop.flush()
                if loop.doorway is not None:
                    loop.doorway.leave()
