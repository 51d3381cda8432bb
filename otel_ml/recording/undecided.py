"""Steps that are over, but not yet the recorder's: only what the program does next can say what they were.

It may do nothing more until it is killed. So a timer files copies of them, as they would be if the run ended
now. The loop belongs to the program's thread, and is only read here.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from otel_ml.recording import verdicts
from otel_ml.recording.passes import Habits, Pass
from otel_ml.telemetry.step import BATCH_SIZE, TOKENS, TRAIN, Step

if TYPE_CHECKING:
    from otel_ml.recording.places import Places
    from otel_ml.recording.recorder import Recorder


def in_loops(recorder: Recorder, loops: Iterable[Places]) -> list[Step]:
    """Numbered copies. None if the program has numbered a step meanwhile, and so is going on."""
    lanes = dict(recorder.lanes)
    upcoming = {mode: lane.upcoming for mode, lane in lanes.items()}
    found = sorted((each for loop in loops for each in _over(loop)), key=lambda each: each[1].end)
    numbers: dict[str, Iterator[int]] = {}
    first = 0 if recorder.last is None else recorder.last.global_number + 1
    copies: list[Step] = []
    for mode, work in found:
        if mode not in lanes or not lanes[mode].by_hand:
            step = copy_of(work)
            step.mode, step.global_number = mode, first + len(copies)
            step.number = next(numbers.setdefault(mode, itertools.count(upcoming.get(mode, 0))))
            for name, count in ((BATCH_SIZE, work.samples), (TOKENS, work.tokens)):
                if count:
                    step.add(name, count)
            copies.append(step)
    return copies if all(lane.upcoming == upcoming[mode] for mode, lane in lanes.items()) else []


def copy_of(step: Step) -> Step:
    """Its times, and those of its scalars that are on the host."""
    copy = Step(step.start)
    copy.mode, copy.number, copy.global_number = step.mode, step.number, step.global_number
    copy.end, copy.stamps, copy.criteria = step.end, step.stamps[:], step.criteria[:]
    copy.error, copy.skipped, copy.scaled = step.error, step.skipped, step.scaled
    for field in ("saved", "observed", "sums", "norms"):
        setattr(copy, field, getattr(step, field).copy())
    return copy


def _over(loop: Places) -> Iterator[tuple[str, Pass]]:
    habits, done, work = loop.habits, loop.done, loop.work
    for each in (*filter(None, [done]), *(loop.pending[:] if habits.by_hand else ())):
        if not (each is loop.latest and loop.is_in_a_call):
            yield TRAIN, each
    at_rest = work is not None and work.worked and not loop.is_in_a_call
    for each in (*loop.held, *filter(None, [work if at_rest else None])):
        if _is_inference(each, habits):
            yield verdicts.inference_mode(each, habits, amid_training=False), each


def _is_inference(work: Pass, habits: Habits) -> bool:
    """Not a teacher's pass, say, which the next backward pass will claim."""
    return not habits.expects_training or (not work.learns and (work.resting or work.scored))
