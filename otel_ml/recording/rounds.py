"""The tape of a loop that repeats itself, and how its `Loop` is told of it.

The tape is one flat list, which gives the garbage collector nothing to do. An entry is four items: a code,
a time, and two values. A code opens a call, and `~code` closes it.

    DATA                                     ~DATA    the batch's size, how many parts it has
    MODEL      its input's size, its tokens  ~MODEL   how many arguments it was given
    CRITERION                                NORM     that of clipping, a key of its gradients
    BACKWARD   the loss, the weights' version
    OPTIMIZER  the learning rate
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from otel_ml.recording.deferral import Deferred
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Pass
from otel_ml.telemetry.rows import Alike
from otel_ml.telemetry.stamps import BACKWARD, DATA, FORWARD, OPTIMIZER
from otel_ml.telemetry.step import BATCH_SIZE, GRAD_NORM, LEARNING_RATE, LOSS, TOKENS

MODEL, CRITERION, NORM = FORWARD, 100, 101
_WIDTH = 4
_PHASES = {DATA: DATA, MODEL: FORWARD, CRITERION: FORWARD, BACKWARD: BACKWARD, OPTIMIZER: OPTIMIZER}


class Rounds:
    """Of the same loader, model and optimizer as `step`, which has just been updated."""

    def __init__(self, loop: Loop, step: Pass, version: Callable[[], int]) -> None:
        self._loop, self._version = loop, version
        self._source, self._model, self._updater = step.source, step.models[0], step.updaters[0]
        self.work = step  # The pass that the loop was last told of.
        self._start = 0

    def read(self, tape: list[Any]) -> list[Deferred]:
        """Whole rounds that are alike become steps all at once. The loop hears of the last, and the rest."""
        codes, first, last = tape[::_WIDTH], 0, 0
        calls: list[Deferred] = []
        if codes.count(~OPTIMIZER) > 3:
            first = codes.index(~OPTIMIZER) + 1
            pattern = codes[first : codes.index(~OPTIMIZER, first) + 1]
            count = (len(codes) - first) // len(pattern) - 1
            last = first + count * len(pattern)
            if count > 0 and codes[first : last + len(pattern)] == pattern * (count + 1):
                steps = self._as_steps(pattern, tape[_WIDTH * (first - 1) : _WIDTH * (last + 1)], count)
                calls += [(self._loop.repeated, steps)] if steps else []
        if not calls:
            first = last = 0
        entries = tape[: _WIDTH * first], tape[_WIDTH * last :]
        before, after = (
            [(self._tell, *each[at : at + _WIDTH]) for at in range(0, len(each), _WIDTH)] for each in entries
        )
        return [*before, *calls, *after]

    def _as_steps(self, pattern: list[int], tape: list[Any], count: int) -> Alike | None:
        """`tape` has one entry more at either end."""
        stride = _WIDTH * len(pattern)

        def column(entry: int, item: int = 1) -> list[Any]:
            return tape[_WIDTH * (entry + 1) + item :: stride][:count]

        def values(code: int, which: int = 0) -> list[Any]:
            return column(pattern.index(code), 2 + which)

        sizes = values(MODEL)
        if self._source is not None:
            fetched, full = values(~DATA), self._source.batch_size
            if fetched != sizes:
                sizes = [
                    b if a is None or (b and b == full) else a for a, b in zip(fetched, sizes, strict=True)
                ]
        counts = {name: each for name, each in ((BATCH_SIZE, sizes), (TOKENS, values(MODEL, 1))) if any(each)}
        if pattern.count(NORM) > 1 or not all(map(all, counts.values())):
            return None
        scalars = {LOSS: values(BACKWARD), **counts, LEARNING_RATE: values(OPTIMIZER)}
        if NORM in pattern:
            scalars[GRAD_NORM] = values(NORM)
        phases = [
            (_PHASES[code], column(at), column(at + 1)) for at, code in enumerate(pattern) if code in _PHASES
        ]
        # With a loader, a step lasts until the next asks for its batch. With none, it ends with its update.
        edge = -1 if self._source is None else 0
        return Alike(column(edge), column(edge + len(pattern)), phases, scalars)

    def _tell(self, code: int, at: int, value: Any, other: Any) -> None:
        loop, work = self._loop, self.work
        if code == DATA:
            loop.wait_begins(DATA, at, self._source)
        elif code == ~DATA:
            self.work = loop.fetched(self._start, at, self._source, size=value)
            self.work.parts = other
        elif code == MODEL:
            self.work = work = loop.forward(at, self._model, graph=True, training=True, site=None)
            work.tokens = other
            work.given(value)
        elif code == ~MODEL:
            loop.stamp(work, FORWARD, self._start, at)
            work.labelled = work.parts > (value or 1)
        elif code == ~CRITERION:
            loop.stamp(work, FORWARD, self._start, at)
            work.scored = True
        elif code == BACKWARD:
            self.work = work = loop.backward(at)
            work.add(LOSS, value)
            work.moved, work.gradients_read = lambda: self._version() != other, True
        elif code == ~BACKWARD:
            loop.stamp(work, BACKWARD, self._start, at)
        elif code == NORM:
            work.set_norm(other, value)
        elif code == OPTIMIZER:
            loop.update_begins(at).observe(LEARNING_RATE, value)
        elif code == ~OPTIMIZER:
            loop.update_ends(at, self._updater)
        self._start = at
