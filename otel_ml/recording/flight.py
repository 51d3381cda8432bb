"""The flight recorder: when a run stalls or ends badly, say where, and save its last steps in full."""

from __future__ import annotations

import mmap
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from otel_ml.recording import memory
from otel_ml.recording.position import Position, locate
from otel_ml.recording.stacks import Stack
from otel_ml.store.notes import FAILURE, Note
from otel_ml.telemetry.stamps import OTHER, PHASE_NAMES, innermost_open, now
from otel_ml.telemetry.step import Step

if TYPE_CHECKING:
    from otel_ml.recording.run import MarkedStep, Run

SIGTERM = "SIGTERM"
MAX_MESSAGE = 1000
_MAX_CAUSES = 16
_RESERVE_BYTES = 32 << 20
_SAVE_SECONDS = 0.8
_SEND_SECONDS = 0.4  # With the wait at exit, still under 3 s for a backend that hangs.

Place = tuple[str | None, int | None, str | None]  # A mode, a step's number and a phase.
_NOWHERE: Place = None, None, None


class FlightRecorder:
    def __init__(self, run: Run) -> None:
        self._run, self._recorder = run, run.recorder
        self._error: BaseException | None = None
        self._failing = threading.RLock()
        self._handled = False
        # Never touched, and so not resident. Under `ulimit -v`, giving it back makes room for our last work.
        self._reserve: mmap.mmap | None = None
        with suppress(OSError):
            self._reserve = mmap.mmap(-1, _RESERVE_BYTES)

    def stalled(self, note: Note) -> None:
        """The job's next event may well be SIGKILL."""
        if note.data["excuse"]:
            self._recorder.note(note.kind, note.data, note.mode, note.step)
            return
        self._save(note)

    def resumed(self, note: Note) -> None:
        self._recorder.note(note.kind, note.data, note.mode, note.step)
        self._recorder.pipeline.incidents.add(note)

    def failed(self, error: BaseException | None) -> None:
        """`error` ends the program, or the `with` block of its run."""
        with self._failing:  # The watchdog may hear of it at the same time as the end does.
            if not (error is None or error is self._error or isinstance(error, SystemExit | GeneratorExit)):
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._reserve, self._error, name = None, error, type(error).__name__
        self._recorder.pipeline.ended_on = name
        stack, message = Stack.of_traceback(error.__traceback__), _message(error)
        cause = "memory" if memory.ran_out(error, message) else "exception"
        place = self._blame(error, stack) if isinstance(error, Exception) else self._place(stack)
        data = {"cause": "interrupt" if isinstance(error, KeyboardInterrupt) else cause, "error": name}
        self._save(_failure(place, stack, data | {"message": message}))

    def signalled(self) -> None:
        """The program has its own handler of SIGTERM, which may end the process in any way."""
        first, self._handled = not self._handled, True
        self._save(self._signal_note(locate(self._run)) if first else None)
        self._recorder.pipeline.destinations.wait(time.monotonic() + _SEND_SECONDS)

    def terminated(self) -> None:
        """SIGTERM ends the process. What is at hand is saved first, as an accelerator may never answer."""
        if _is_idle_in_pool():  # That is how `with multiprocessing.Pool()` ends its workers.
            self._save(None)
            return
        self._recorder.pipeline.ended_on = SIGTERM
        at = locate(self._run)
        self._save(None if self._handled else self._signal_note(at))
        if at is not None and at.step is not None:
            self._cut_short(at.step, SIGTERM)

    def _signal_note(self, at: Position | None) -> Note:
        stack = Stack.of_thread(threading.main_thread().ident if at is None else at.thread)
        data = {"cause": "signal", "error": SIGTERM, "message": "", "handled": self._handled}
        return _failure(self._place(stack, at), stack, data)

    def _place(self, stack: Stack, at: Position | None = None) -> Place:
        at = at or locate(self._run)
        if at is None or not (at.is_within_a_step or self._recorder.sites.in_loop(stack)):
            return _NOWHERE
        if at.loop is not None and (work := at.loop.work) is not None:
            work.left = True
        if at.step is None and (left := self._left_step()) is not None:
            return left.mode, left.number, _failed_phase(left)
        return at.mode, at.number, at.phase

    def _blame(self, raised: Exception, stack: Stack) -> Place:
        """Find the step that the error came from, and mark it if nothing has seen it fail."""
        at, recorder, error = locate(self._run), self._recorder, type(raised).__name__
        causes = _causes(raised)
        if at is None:
            return _NOWHERE
        if at.step is not None:
            self._cut_short(at.step, error)
            return at.mode, at.number, _failed_phase(at.step)
        work = None if at.loop is None else at.loop.latest
        if work is not None and work.error in causes:
            return at.mode, at.number, _failed_phase(work)
        if (last := recorder.last) is not None and last.error in causes:
            return last.mode, last.number, _failed_phase(last)
        if not recorder.sites.in_loop(stack):
            return _NOWHERE
        if (left := self._left_step()) is not None:
            with recorder.lock:  # `steps` saw only that its loop was left.
                if finished := recorder.lane(left.mode).finished:
                    left.error, left.failed_in = error, 0
                    finished[-1] = left if isinstance(finished[-1], bytes) else finished[-1]
        elif work is not None and at.loop is not None and work is not at.loop.done:
            work.error, work.failed_in = error, 0
        return self._place(stack, at)

    def _left_step(self) -> MarkedStep | None:
        """Had its loop gone on, a newer step would have begun."""
        step = self._run.newest
        return step if step is not None and step is self._recorder.last and step.iterating else None

    def _cut_short(self, step: MarkedStep, error: str) -> None:
        step.failed_in = innermost_open(step.stamps) or step.failed_in or 0
        while code := innermost_open(step.stamps):
            step.stamps += (~code, now())
        if step.fetching:
            self._recorder.lane(step.mode).number(step)
            step.fetching = False
        step.error = error
        self._run.end(step, None)

    def _save(self, note: Note | None) -> None:
        """Put all that is finished in the folder, and on its way to the backends."""
        recorder, deadline = self._recorder, time.monotonic() + _SAVE_SECONDS
        pipeline, folder = recorder.pipeline, recorder.pipeline.folder
        if recorder.lock.acquire(timeout=_SAVE_SECONDS):
            try:
                recorder.tick(urgent=True)
                if note is not None and (pipeline.recorded or self._run.activity()) and not self._run.closed:
                    pipeline.incidents.add(note)
                    recorder.note(note.kind, note.data, note.mode, note.step)
                    recorder.drain()
                    pipeline.trace_incident(note)
                if pipeline.recorded and not self._run.closed:
                    pipeline.destinations.send(lambda meters: None, everything=True)
            finally:
                recorder.lock.release()
        elif note is not None and folder is not None:
            folder.append_notes([note])  # The program is stuck in our own code, as for an accelerator.
        if folder is not None:
            folder.outbox.wait(deadline)
            folder.writer.flush()


def _is_idle_in_pool() -> bool:
    multiprocessing: Any = sys.modules.get("multiprocessing")
    is_worker = multiprocessing is not None and "PoolWorker-" in multiprocessing.current_process().name
    return is_worker and not Stack.of_thread(threading.main_thread().ident).in_pools_task


def _failure(place: Place, stack: Stack, data: Mapping[str, Any]) -> Note:
    mode, number, phase = place
    data = {"handled": False, **data, "phase": phase, "resident": memory.resident(), **stack.described()}
    return Note(FAILURE, mode, number, time.time_ns(), data)


def _causes(error: BaseException | None) -> list[str]:
    """Its type's name, and those of the errors that led to it."""
    names: list[str] = []
    while error is not None and len(names) < _MAX_CAUSES:
        names.append(type(error).__name__)
        error = error.__cause__ or error.__context__
    return names


def _failed_phase(step: Step) -> str:
    return PHASE_NAMES[step.failed_phase()] or OTHER


def _message(error: BaseException) -> str:
    try:
        return str(error)[:MAX_MESSAGE]
    except Exception:  # Its `__str__` is the user's.
        return ""
