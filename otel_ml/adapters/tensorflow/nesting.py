"""Tapes inside tapes, as for a penalty on the gradients or for meta-learning."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from otel_ml.adapters.keras.notes import Note

MAX_INNER = 1024


class Nesting:
    """One thread's. A gradient that an outer tape recorded is part of that tape's loss, not a second loss."""

    def __init__(self) -> None:
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()
        self._inner: weakref.WeakKeyDictionary[Any, deque[tuple[set[int], Any]]] = weakref.WeakKeyDictionary()

    def opens(self, tape: Any) -> None:
        self._open.add(tape)

    def closes(self, tape: Any) -> None:
        self._open.discard(tape)

    def differentiated(self, tape: Any, note: Note) -> None:
        """Withdraw the losses that this one was made from. Those of other variables, as in a GAN, stand."""
        if not (self._open or self._inner):
            return
        variables = {id(each()) for each in note.variables}
        for inner, scalars in self._inner.pop(tape, ()):
            if inner & variables:
                scalars[0] = None
        for outer in self._open:
            if outer is not tape:
                self._inner.setdefault(outer, deque(maxlen=MAX_INNER)).append((variables, note.scalars))
