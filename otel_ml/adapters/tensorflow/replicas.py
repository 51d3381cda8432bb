"""An eager `Strategy.run`: each replica has a thread, and their notes make one step."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from otel_ml.adapters.keras.contexts import SharedContext
from otel_ml.adapters.keras.hearing import Listener
from otel_ml.adapters.keras.notes import Note
from otel_ml.adapters.keras.packing import Packing


class Replicas:
    """The threads take turns, so nothing here needs a lock."""

    wants_tensors = True

    def __init__(self, listener: Listener) -> None:
        self.owner = threading.get_ident()
        self._listener = listener
        self._in_context = SharedContext()
        self._notes: list[Note] = []

    def expect(self, notes: Sequence[Note], looped: bool = False) -> None:
        self._in_context(self._listener.expect, notes)

    def take(self, notes: Sequence[Note], more: bool = False) -> None:
        self._notes += notes

    take_turn = take

    def postponer(self, packing: Packing) -> None:
        return None

    def fail(self, error: BaseException) -> None:
        self._in_context(self._listener.fail, error)

    def stamp(self, code: int, start: int, end: int) -> None:
        pass  # The replicas' phases overlap.

    def data_ends(self) -> None:
        pass

    def inferred(self, start: int, end: int, size: int | None) -> None:
        pass

    def saved(self, start: int, end: int) -> None:
        pass

    def hand_over(self) -> None:
        self._in_context(self._listener.take, self._notes)
