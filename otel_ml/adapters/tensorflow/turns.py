"""Optimizers that take turns share a step, so an update ends one only if no other is to follow."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from otel_ml.adapters.keras import arrays, private
from otel_ml.adapters.keras.hearing import Board
from otel_ml.adapters.keras.notes import Kind, Note

_PATIENCE = 10  # Steps for which one may act alone, as a critic does, before another's first turn.


class Turns:
    """One thread's. `acted` is always the optimizers of the open step, in order."""

    def __init__(self) -> None:
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()  # By another, in some step.
        self._closers: weakref.WeakSet[Any] = weakref.WeakSet()  # No other follows them in a step.
        self._steps_alone = 0  # In a row, of the latest optimizer.
        self._models: set[int] = set()  # The ids of those that the latest update's pass called,
        self._variables: set[int] = set()  # and of what it moved.

    def is_complete(self, acted: Sequence[Any], notes: Sequence[Note]) -> bool:
        """Whether the update among these notes ends the step."""
        latest = _optimizers(notes)[-1]  # None if a concrete function has outlived it.
        if latest is None or len(Board.optimizers) <= len(acted) or latest in self._closers:
            self._steps_alone = 0
            return True
        self._models, self._variables = _models(notes), _variables(notes)
        return False

    def is_next_step(self, acted: Sequence[Any], notes: Sequence[Note]) -> bool:
        """Whether an update among these notes belongs to the next step, while the open one waits."""
        if not (coming := _optimizers(notes)):
            return False
        last = acted[-1]
        if any(each in acted for each in coming):
            self._steps_alone = self._steps_alone + 1 if len(acted) == 1 else 0
            awaited = 0 < self._steps_alone < _PATIENCE and any(map(_is_unused, Board.optimizers))
            if not awaited and last not in self._followed:
                self._closers.add(last)
            return True
        # After a run of steps, another optimizer takes its turn only if it trains against the same model.
        takes_turn = self._models & _models(notes) and not self._variables & _variables(notes)
        moved_on, self._steps_alone = self._steps_alone > 0 and not takes_turn, 0
        if not moved_on:
            self._followed.add(last)
        return moved_on


def _is_unused(optimizer: Any) -> bool:
    seen = arrays.readable(private.batches_seen(optimizer))
    return seen is not None and not arrays.number(seen)


def _optimizers(notes: Sequence[Note]) -> list[Any]:
    return [note.about.optimizer() for note in notes if note.kind is Kind.UPDATE]


def _models(notes: Sequence[Note]) -> set[int]:
    return {id(note.about()) for note in notes if note.kind is Kind.MODEL}


def _variables(notes: Sequence[Note]) -> set[int]:
    return {id(each()) for note in notes if note.kind is Kind.UPDATE for each in note.variables}
