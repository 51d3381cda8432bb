"""Where the program is in its steps, as another thread or a signal's handler can tell."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, NamedTuple

from otel_ml.telemetry.stamps import DATA, OTHER
from otel_ml.telemetry.step import TRAIN

if TYPE_CHECKING:
    from otel_ml.recording.loop import Loop
    from otel_ml.recording.run import MarkedStep, Run


class Position(NamedTuple):
    mode: str
    number: int  # Of the step under way; between steps, of the next.
    phase: str
    moved: int  # When a step or a phase last began or ended.
    thread: int | None
    step: MarkedStep | None = None  # If one that is marked is open.
    loop: Loop | None = None  # If steps are found automatically.

    @property
    def is_within_a_step(self) -> bool:
        """For certain. If not, the stack may still show that the program is in its loop."""
        return self.step is not None or self.phase != OTHER


def locate(run: Run) -> Position | None:
    """None while no step has begun."""
    if (activity := run.activity()) is None:
        return None
    recorder, step, phase = run.recorder, run.newest, activity.phase
    if step is not None and not step.end:
        moved = max(activity.last_end, step.start, *step.stamps[1::2], _moved(step.loop))
        number = recorder.lane(step.mode).upcoming if step.fetching else step.number
        return Position(step.mode, number, phase, moved, step.thread, step)
    thread, loop = run.loops.leading()
    moved = max(activity.last_end, _moved(loop))
    if loop is not None and (work := loop.latest) is not None:
        mode = loop.likely_mode(work)
        number = recorder.lane(mode).upcoming + loop.steps_before(work, mode)
        # The rest of a loader's turn belongs to its step. All other time after an update is the next one's.
        over = work is loop.done and not work.error and (loop.waits_for == DATA or work.source is None)
        return Position(mode, number + over, phase, moved, thread, loop=loop)
    mode = TRAIN if recorder.last is None else recorder.last.mode
    thread = thread or (threading.main_thread().ident if step is None else step.thread)
    return Position(mode, recorder.lane(mode).upcoming, phase, moved, thread, loop=loop)


def _moved(loop: Loop | None) -> int:
    if loop is None:
        return 0
    work, opened = loop.latest, (start for _, start, _ in loop.open_phases[-1:])
    return max(loop.waits_since, loop.update_starts, 0 if work is None else work.end, *opened)
