"""A worker's stored summaries a step at a time, which is far quicker than asking each tensor for its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from otel_ml.collections import ModeKeys
from otel_ml.store import summaries
from otel_ml.store.errors import DamagedData
from otel_ml.store.stored_summaries import Place
from otel_ml.store.watch import DAMAGE
from otel_ml.tensors import Summary

if TYPE_CHECKING:
    from otel_ml.store.run import Run

# The start of a `summaries.ROW`: a Summary's fields up to its scale.
_FIELDS = Summary._fields[:9]
STATISTICS = np.dtype(
    {"names": _FIELDS, "formats": ["<i8", *["<f8"] * 5, *["<i8"] * 3], "itemsize": summaries.ROW.size}
)


class SummaryFrames:
    """`names` are in the order of their first saving, which is the model's. Of a shard, the worker's own."""

    def __init__(self, run: Run, mode: ModeKeys, worker: str) -> None:
        self._source, self._catalog = run._stored.source, run._stored.catalog
        self._mode, self._worker = mode, worker
        self._places: dict[int, list[Place]] = {}
        for step, place in run._stored.summaries.refresh().each(mode, worker):
            if place.mode is mode:
                self._places.setdefault(step, []).append(place)
        self.steps = sorted(self._places)
        rosters = {id(place.roster): place.roster for step in self.steps for place in self._places[step]}
        self.names = list(dict.fromkeys(name for roster in rosters.values() for name in roster.rows))
        index = {name: number for number, name in enumerate(self.names)}
        self._indices = {
            key: np.array([index[name] for name in each.rows], int) for key, each in rosters.items()
        }

    def statistics(self, step: int) -> NDArray[Any]:
        """STATISTICS for each of `names`. One that has no summary at this step has a negative count."""
        found = np.zeros(len(self.names), STATISTICS)
        found["count"] = -1
        for place in self._places.get(step, ()):
            indices = self._indices[id(place.roster)]
            try:
                data = self._read(place, summaries.STEP.size + len(indices) * STATISTICS.itemsize)
                found[indices] = np.frombuffer(data, STATISTICS, offset=summaries.STEP.size)
            except DAMAGE as error:
                self._source.damaged(place.file, error)
        return found

    def load(self, step: int, names: Iterable[str]) -> dict[str, Summary]:
        """Those of the tensors that have a summary at this step, with their histograms."""
        found: dict[str, Summary] = {}
        names = list(names)
        for place in self._places.get(step, ()):
            try:
                found.update(self._decode(place, [name for name in names if name in place.roster.rows]))
            except DAMAGE as error:
                self._source.damaged(place.file, error)
        return found

    def raw_names(self, step: int) -> set[str]:
        """The tensors of which the step holds more than a summary: their values."""
        entries = self._catalog.refresh().at(step, self._mode, self._worker)
        return {name for entry in entries for name in entry.contents.slots.values}

    def recorded_names(self, step: int) -> set[str]:
        """The tensors of which the step holds values, reductions or a shape."""
        entries = self._catalog.refresh().at(step, self._mode, self._worker)
        return {name for entry in entries for name in entry.contents.slots.names}

    def _decode(self, place: Place, names: list[str]) -> Iterator[tuple[str, Summary]]:
        data = self._read(place, place.end - place.start) if names else b""
        for name in names:
            yield (
                name,
                summaries.decode(lambda start, length: data[start : start + length], place.roster, name),
            )

    def _read(self, place: Place, length: int) -> bytes:
        data = self._source.folder.read_range(place.file, place.start, min(length, place.end - place.start))
        if len(data) < length:
            raise DamagedData("a summary does not fit its frame")
        return data
