"""The loops of one run: one for each thread, and one inside each step that is marked by hand."""

from __future__ import annotations

import threading

from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Habits
from otel_ml.recording.recorder import Recorder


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

    def flush(self, *, only_dead: bool = False) -> None:
        for thread in list(self._all):
            if not (only_dead and thread.is_alive()) and (loop := self._all.pop(thread, None)) is not None:
                loop.flush()
