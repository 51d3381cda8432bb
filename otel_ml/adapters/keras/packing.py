"""Notes as the flat lists of tensors that compiled code can give out, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from otel_ml.adapters.keras.notes import Note, Rows


class Unpacker(Protocol):
    def unpack(self, values: Sequence[Any], /, tensors: bool) -> list[Note]: ...


class Packing:
    def __init__(self, notes: Sequence[Note], is_symbolic: Callable[[Any], bool]) -> None:
        self.values: list[Any] = []  # The scalars first. Whoever packs them takes them away.
        places: dict[int, _Place] = {}

        def place(value: Any) -> Any:
            if isinstance(value, Rows):
                return Rows(*map(place, value))
            if not is_symbolic(value):
                return value
            if id(value) not in places:
                places[id(value)] = _Place(len(self.values))
                self.values.append(value)
            return places[id(value)]

        scalars = [tuple(map(place, note.scalars)) for note in notes]
        self.scalar_count = len(self.values)
        self.notes = [
            Note(note.kind, note.about, own, tuple(map(place, note.tensors)))
            for note, own in zip(notes, scalars, strict=True)
        ]

    def take_values(self) -> list[Any]:
        values, self.values = self.values, []
        return values

    def unpack(self, values: Sequence[Any], tensors: bool) -> list[Note]:
        return [
            Note(kind, about, _filled(scalars, values), _filled(own, values) if tensors else ())
            for kind, about, scalars, own in self.notes
        ]


def _filled(places: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """No closure that calls itself: that cycle would keep each step's gradients until a collection."""
    filled = []
    for each in places:
        if each.__class__ is _Place:
            filled.append(values[each])
        else:
            filled.append(Rows(*_filled(each, values)) if each.__class__ is Rows else each)
    return filled


class _Place(int):
    """Stands in a note for the tensor at this index."""
