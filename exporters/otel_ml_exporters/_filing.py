"""Write what spans and metric points say about steps in the run folder's own terms."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from opentelemetry.sdk.metrics.export import MetricsData
from opentelemetry.sdk.trace import ReadableSpan

from otel_ml._faults import warn_once
from otel_ml.collections import CollectionKeys, CollectionManager, ModeKeys
from otel_ml.store.table import ABSENT, Series, StepBlock
from otel_ml.store.writer import RunWriter
from otel_ml_exporters._histograms import to_summary
from otel_ml_exporters._numbering import Numbering
from otel_ml_exporters._points import LOSS, StepPoints, by_step
from otel_ml_exporters._step_spans import Row, StepFinder

# Series that are labelled with an id would otherwise grow the collections file without end.
_MAX_MEMBERS = 50_000
_REMEMBERED_SCALARS = 20_000

_Scalar = tuple[str, int, float]  # Its name, step and value.


class Filing:
    def __init__(self) -> None:
        self._numbering = Numbering()
        self._finder = StepFinder()
        self._manager = CollectionManager()
        self._members: set[tuple[str, str]] = set()
        self._tabled: OrderedDict[tuple[ModeKeys, str, int, str], None] = OrderedDict()

    def spans(self, writer: RunWriter, spans: Sequence[ReadableSpan]) -> None:
        by_mode: dict[ModeKeys, list[tuple[int, int, Row]]] = defaultdict(list)
        for row in self._finder.rows(spans):
            step = self._numbering.counts[row.mode] if row.step is None else row.step
            by_mode[row.mode].append((step, self._numbering.global_step(row.mode, step), row))
        for mode, numbered in by_mode.items():
            steps, global_steps, rows = zip(*numbered, strict=True)
            phases = dict.fromkeys(phase for row in rows for phase in row.phases)
            losses = [(LOSS, step, row.loss) for step, _, row in numbered if row.loss is not None]
            block = StepBlock(
                mode,
                np.array(steps, np.int64),
                np.array(global_steps, np.int64),
                np.array([row.start for row in rows], np.int64),
                np.array([row.duration for row in rows], np.int64),
                np.array([row.flags for row in rows], np.uint8),
                {name: np.array([row.phases.get(name, ABSENT) for row in rows], np.int64) for name in phases},
                self._new_series(mode, losses),
            )
            writer.append_steps(block)

    def metrics(self, writer: RunWriter, data: MetricsData) -> None:
        scalars: dict[ModeKeys, list[_Scalar]] = defaultdict(list)
        for (mode, step), points in by_step(data).items():
            global_step = self._numbering.fresh() if step is None else self._numbering.global_step(mode, step)
            step = global_step if step is None else step
            self._write_step(writer, mode, step, global_step, points)
            scalars[mode] += [(name, step, value) for name, value in points.scalars.items()]
        for mode, found in scalars.items():
            writer.append_steps(StepBlock(mode, scalars=self._new_series(mode, found)))

    def _write_step(
        self, writer: RunWriter, mode: ModeKeys, step: int, global_step: int, points: StepPoints
    ) -> None:
        tensors = {f"scalar/{name}": np.array([value]) for name, value in points.scalars.items()}
        homes = {
            (
                CollectionKeys.LOSSES if name.partition("{")[0] == LOSS else CollectionKeys.METRICS,
                f"scalar/{name}",
            )
            for name in points.scalars
        }
        summaries = {
            name: to_summary(point, points.reductions.get(name, {}))
            for name, point in points.histograms.items()
        }
        # smdebug knows no summaries, so this is all that it would see of those tensors.
        outlines = {name: {"min": s.min, "max": s.max, "mean": s.mean} for name, s in summaries.items()}
        # Collections go first, so that a live reader never finds a tensor that is in none.
        self._list_members(writer, points.members | homes)
        writer.write_step(
            mode,
            step,
            global_step,
            points.time,
            tensors=tensors,
            reductions=outlines | points.reductions,
            summaries=summaries,
        )

    def _list_members(self, writer: RunWriter, members: set[tuple[str, str]]) -> None:
        new = members - self._members
        if not new:
            return
        if len(self._members) >= _MAX_MEMBERS:
            warn_once("members", f"there are over {_MAX_MEMBERS:,} series; later ones join no collection")
            return
        for collection, tensor in sorted(new):
            self._manager.get(collection).add_tensor_name(tensor)
        writer.write_collections(self._manager)
        self._members |= new

    def _new_series(self, mode: ModeKeys, scalars: Iterable[_Scalar]) -> dict[str, Series]:
        """Without repeats: a loss comes by span and by gauge, and a gauge may come at every export."""
        found: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for name, step, value in scalars:
            key = mode, name, step, value.hex()
            if key not in self._tabled:
                self._tabled[key] = None
                found[name].append((step, value))
        while len(self._tabled) > _REMEMBERED_SCALARS:
            self._tabled.popitem(last=False)
        return {
            name: (np.array([step for step, _ in series], np.int64), np.array([value for _, value in series]))
            for name, series in found.items()
        }
