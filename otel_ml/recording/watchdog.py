"""A thread that watches the clock: for stalls, memory and losses. It needs no step to end."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from otel_ml._faults import contain
from otel_ml._threads import Background
from otel_ml.recording import memory
from otel_ml.recording.stalls import Stalls
from otel_ml.store.notes import DROPPED, MEMORY

if TYPE_CHECKING:
    from otel_ml.recording.flight import FlightRecorder
    from otel_ml.recording.run import Run

# Memory is noted at a twentieth of the run's age while it moves, and otherwise at a quarter: a short run
# shows a trend, and a long one stays small.
_SOONEST, _LOOK_SECONDS, _LATEST = 0.04, 2.0, 30.0
_JOIN_SECONDS = 0.25
_MOVING = 0.005  # A change in resident memory from one look to the next.
_WORTH_A_NOTE = 0.02  # A change in resident memory that is noted at the next look.


class Watchdog:
    def __init__(self, run: Run, flight: FlightRecorder) -> None:
        self._recorder, self._flight, self._stalls = run.recorder, flight, Stalls(run, flight)
        self._born = time.monotonic()
        self._noted_at, self._noted_resident = 0.0, 0
        self._resident, self._is_moving = 0, True
        self._dropped: dict[str, int] = {}
        self._stopped = threading.Event()
        self._thread = Background("otel-ml watchdog", self._watch)
        with suppress(RuntimeError):  # No thread can start while the interpreter exits.
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(_JOIN_SECONDS)
        self._stalls.close()

    def _watch(self) -> None:
        looked = self._born
        longest = min(
            _LOOK_SECONDS, max(self._stalls.least / 5, 0.02) if self._stalls.least else _LOOK_SECONDS
        )
        while not self._stopped.wait(seconds := min(self._interval(), longest)):
            before, looked = looked, time.monotonic()
            try:
                self._look(min(looked - before, 4 * seconds))
            except Exception as error:
                contain(error, "watching for a stall")

    def _interval(self) -> float:
        age = time.monotonic() - self._born
        return min(max(age / (20 if self._is_moving else 4), _SOONEST), _LATEST)

    def _look(self, elapsed: float) -> None:
        if not threading.main_thread().is_alive():
            self._flight.failed(uncaught())  # Other threads may keep the process from exiting for ever.
        if self._stalls.least:
            self._stalls.look(elapsed)
        recorder = self._recorder
        if recorder.last is None and not recorder.pipeline.recorded:
            return  # A note alone must not make a folder.
        resident = memory.resident()
        self._is_moving, self._resident = abs(resident - self._resident) > _MOVING * resident, resident
        changed = abs(resident - self._noted_resident) > _WORTH_A_NOTE * resident
        if changed or time.monotonic() - self._noted_at >= 0.9 * self._interval():
            self._noted_at, self._noted_resident = time.monotonic(), resident
            if changed:  # Otherwise it does not matter that the step's number may be a batch behind.
                recorder.program.catch_up()
            self._note_memory(resident)
            if (dropped := recorder.pipeline.dropped()) != self._dropped:
                self._dropped = dropped
                recorder.note(DROPPED, dropped)

    def _note_memory(self, resident: int) -> None:
        recorder = self._recorder
        data: dict[str, Any] = {"resident": resident, "limit": memory.limit()}
        if found := {each.name: each.memory for read in recorder.accelerators for each in read()}:
            data["accelerators"] = found
        last = recorder.last
        recorder.note(MEMORY, data, *(() if last is None else (last.mode, last.number)))


def uncaught() -> BaseException | None:
    """The exception that ended the main thread. At a prompt, the last exception ended nothing."""
    return None if hasattr(sys, "ps1") or sys.flags.interactive else getattr(sys, "last_value", None)
