"""All that an ordinary batch has to tell, as one short vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from otel_ml.adapters.keras.notes import Kind, Note
from otel_ml.adapters.keras.private import on_host
from otel_ml.telemetry.step import BATCH_SIZE, LEARNING_RATE, LOSS


class Digest:
    """The vector begins with the scalars in `names`. The probes' sums follow."""

    def __init__(self, names: Sequence[str], updates: list[Any], probes: list[tuple[Note, slice]]) -> None:
        self.names, self._updates, self._probes = names, updates, probes

    def unpack(self, values: Sequence[Any], tensors: bool = False) -> list[Note]:
        """Takes the vector alone, for a step that turns out to need more than its scalars."""
        numbers = on_host(values[0]).tolist()
        named = dict(zip(self.names, numbers, strict=False))
        return [
            Note(Kind.TRACKED, None, [named[LOSS], 1.0]),
            *(probe._replace(scalars=[numbers[place]]) for probe, place in self._probes),
            *(Note(Kind.UPDATE, about, [named.get(LEARNING_RATE), None, None]) for about in self._updates),
            Note(Kind.BATCH, None, [named[BATCH_SIZE]]),
        ]


def digest(notes: Sequence[Note], terms_of: Callable[[Any], list[Any]]) -> tuple[Digest, list[Any]] | None:
    """With the vector's terms. None unless the notes are of one batch, with one loss and a known size."""
    losses, sizes, rates = (
        [note.scalars[0] for note in notes if note.kind is kind and note.scalars[0] is not None]
        for kind in (Kind.TRACKED, Kind.BATCH, Kind.UPDATE)
    )
    if len(losses) != 1 or len(sizes) != 1:
        return None
    terms = [*losses, *sizes, *rates[:1]]
    names, probes = (LOSS, BATCH_SIZE, LEARNING_RATE)[: len(terms)], []
    for note in notes:
        if note.kind in (Kind.GRADIENT_SUMS, Kind.VALUE_SUMS):
            first = len(terms)
            terms += terms_of(note.scalars[0])
            probes.append((Note(note.kind, note.about), slice(first, len(terms))))
    return Digest(names, [note.about for note in notes if note.kind is Kind.UPDATE], probes), terms
