"""Which scalars and tensors held NaN or infinity, and from when."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from otel_ml._text import counted, number
from otel_ml.cli import layout
from otel_ml.cli.contents import Contents
from otel_ml.cli.thinning import evenly
from otel_ml.collections import CollectionKeys, ModeKeys
from otel_ml.store.table import Series

_BUDGET = 30_000  # Stored summaries that can be read in a second or two.
_BUDGET_ON_S3 = 200
_VALUES_PER_READ = 20_000  # Summarising so many raw values takes as long as reading one of those.
# Unlike a product or a sum, these are finite whenever the tensor is.
_NEVER_OVERFLOW = ("min", "max", "mean", "l2")


class _Finding(NamedTuple):
    mode: ModeKeys
    step: int
    name: str
    what: str


def section(
    contents: Contents, scalars: Mapping[tuple[str, ModeKeys], Series], limit: int | None
) -> tuple[list[str], bool]:
    """The lines, and whether the run was so long that it was only sampled. Without a `limit` none is."""
    search = _Search(contents, thorough=limit is None)
    findings = sorted(
        [*_in_scalars(scalars), *search.findings()], key=lambda each: (each.mode.value, each.step)
    )
    shown, note = layout.cut(findings, limit)
    rows = [[each.name, f"{each.mode.name.lower()} step {each.step:,}", each.what] for each in shown]
    return layout.table(["Not finite", "first at", ""], rows, "<<") + note if rows else [], search.sampled


def _in_scalars(scalars: Mapping[tuple[str, ModeKeys], Series]) -> Iterator[_Finding]:
    for (name, mode), (steps, values) in scalars.items():
        bad = np.flatnonzero(~np.isfinite(values))
        if len(bad):
            what = f"{number(values[bad[0]])}; {len(bad):,} of {counted(len(values), 'step')}"
            yield _Finding(mode, int(steps[bad[0]]), name, what)


class _Search:
    def __init__(self, contents: Contents, thorough: bool) -> None:
        self._contents = contents
        # In a table of trees, NaN only marks a leaf.
        groups = (names for key, names in contents.tensors.items() if key != CollectionKeys.TREES)
        self._names = [name for names in groups for name in names]
        self._thorough = thorough
        self.sampled = False

    def findings(self) -> Iterator[_Finding]:
        for name in self._names:
            in_each_mode = (self._first(name, mode) for mode in self._contents.modes)
            if finding := next(filter(None, in_each_mode), None):
                yield finding

    def _first(self, name: str, mode: ModeKeys) -> _Finding | None:
        steps = self._contents.tensor_steps(name, mode)
        if not steps:
            return None
        sample = steps if self._thorough else evenly(steps, self._allowance(name, mode, steps[-1]))
        self.sampled |= len(sample) < len(steps)
        clean = -1
        for step in sample:
            if self._check(name, mode, step):
                since = (self._check(name, mode, each) for each in steps if clean < each <= step)
                return next(filter(None, since))
            clean = step
        return None

    def _allowance(self, name: str, mode: ModeKeys, last: int) -> int:
        contents, cost = self._contents, 1
        if contents.reads(name) > 1:
            cost += contents.reads(name) // len(self._names)  # One read of each worker serves all its shards.
        elif contents.run.has_tensor(name) and not contents.reductions(name, last, mode):
            cost += math.prod(contents.shape(name, last, mode) or ()) // _VALUES_PER_READ
        return max((_BUDGET_ON_S3 if contents.remote else _BUDGET) // len(self._names) // cost, 2)

    def _check(self, name: str, mode: ModeKeys, step: int) -> _Finding | None:
        if self._contents.has_finite_shards(name, step, mode):
            return None
        if summary := self._contents.summary(name, step, mode):
            kinds = {"NaN": summary.nan_count, "Inf": summary.inf_count}
            what = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
            size = counted(summary.count + sum(kinds.values()), "value")
            return _Finding(mode, step, name, f"{what} of {size}") if what else None
        for op, value in self._contents.reductions(name, step, mode).items():
            if op.removeprefix("abs_") in _NEVER_OVERFLOW and not math.isfinite(value):
                return _Finding(mode, step, name, f"its {op} is {number(value)}")
        return None
