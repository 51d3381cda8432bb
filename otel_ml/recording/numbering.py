"""Number steps as the program does, when it resumes from a checkpoint."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from otel_ml._faults import contain, warn_once
from otel_ml.recording import active
from otel_ml.recording.api import mode_name

if TYPE_CHECKING:
    from otel_ml.collections import ModeKeys
    from otel_ml.recording.run import Run

__all__ = ["set_step"]

_MOST = 10**11  # Well below what a run folder can name, to leave room for the steps to come.


def set_step(n: int, mode: ModeKeys | str = "train") -> None:
    """Give the number `n` to the step under way, or else to the next, and count on from there.

    Call it when you load a checkpoint. Within an attempt the count only goes forward.
    """
    run = active.run
    if run is None or (active.compiling is not None and active.compiling()):
        return
    try:
        number, name = _whole(n), mode_name(mode)
        if not 0 <= number <= _MOST:
            raise ValueError
    except (TypeError, ValueError):
        allowed = f"a whole number from 0 to {_MOST:,} and a mode"
        warn_once("set_step", f"set_step takes {allowed}, not {n!r:.40} and {mode!r:.40}; it has no effect")
        return
    try:
        _align(run, name, number)
    except Exception as error:
        contain(error, "setting the step")


def _whole(value: Any) -> int:
    return operator.index(int(value) if isinstance(value, float) and value.is_integer() else value)


def _align(run: Run, mode: str, number: int) -> None:
    recorder = run.recorder
    if not recorder.awake:
        recorder.skip_to(mode, number)
        return
    lane, step = recorder.lane(mode), run.current()
    numbered = step if step is not None and step.mode == mode and not step.fetching else None
    loop = run.loops.thread.loop if step is None and not lane.by_hand else None
    expected = numbered.number if numbered else lane.upcoming + (loop.unnumbered(mode) if loop else 0)
    if number > expected:
        if loop is not None:
            loop.number_finished(mode)
        if numbered is not None:
            lane.give_back(numbered.number)
        recorder.skip_to(mode, number)
        if numbered is not None:
            numbered.due = frozenset()
            if lane.number(numbered):
                run.look_before(numbered)
    elif number < expected - 1:  # One less is the step that has just ended.
        warn_once(
            "set_step back",
            f"set_step({number}) has no effect, since this attempt is at {mode} step {expected}; "
            "to go back, start a new one with otel_ml.shutdown() and otel_ml.init()",
        )
