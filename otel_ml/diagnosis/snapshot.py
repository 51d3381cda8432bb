"""The statistics of one step's tensors, as a table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from otel_ml.diagnosis.given import Statistics, Tensors
from otel_ml.tensors import Summary

Indexes = NDArray[np.intp]
Floats = NDArray[np.float64]

_GRADIENT = re.compile(r"gradient/(.+)|gradients/(.+)Grad", re.DOTALL)
_KERAS_WEIGHT = re.compile(r"(?:[^/]+/)?weights/(.+):0", re.DOTALL)
_BIAS = re.compile(r"(bias|beta)[^/.]*$", re.IGNORECASE)


class Layout:
    """What each row is. Most steps of a run have the same tensors, and share one of these."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.rows = {name: row for row, name in enumerate(names)}
        by_stem = {match[1]: name for name in names if (match := _KERAS_WEIGHT.fullmatch(name))}
        matches = [(row, match) for row, name in enumerate(names) if (match := _GRADIENT.fullmatch(name))]
        stems = [match[1] or match[2] for _, match in matches]
        # The rest have an entry for each gradient.
        self.parameters = [by_stem.get(stem, stem) for stem in stems]
        self.gradients: Indexes = np.array([row for row, _ in matches], np.intp)
        self.weights: Indexes = np.array([self.rows.get(name, -1) for name in self.parameters], np.intp)
        self.biases = np.array([is_bias(stem) for stem in stems], bool)


@lru_cache(maxsize=8192)
def is_bias(name: str) -> bool:
    return _BIAS.search(name) is not None


def is_gradient(name: str) -> bool:
    return _GRADIENT.fullmatch(name) is not None


_layout_of = lru_cache(maxsize=16)(Layout)


class Snapshot(Tensors):
    """A summarised step as the built-in rules read it: by whole columns."""

    def __init__(self, mode: str, step: int, names: tuple[str, ...], table: Floats) -> None:
        """`table` has a row for each name, and a column for each field of `Statistics`."""
        self.table, self.layout = table, _layout_of(names)
        super().__init__(mode, step, self.layout.rows, table)

    @classmethod
    def of(cls, mode: str, step: int, summaries: Mapping[str, Summary]) -> Snapshot:
        width = len(Statistics._fields)
        table = np.array([summary[:width] for summary in summaries.values()], np.float64)
        return cls(mode, step, tuple(summaries), table.reshape(-1, width))

    def with_gradients_of(self, other: Snapshot) -> Snapshot:
        rows = other.layout.gradients
        names = (*self.layout.names, *(other.layout.names[row] for row in rows))
        return Snapshot(self.mode, self.step, names, np.concatenate((self.table, other.table[rows])))

    def column(self, field: str) -> Floats:
        return self.table[:, Statistics._fields.index(field)]

    @cached_property
    def broken(self) -> NDArray[np.bool_]:
        """The rows that hold a NaN or an infinity."""
        return self.column("nan_count") + self.column("inf_count") > 0

    @cached_property
    def gradient_sizes(self) -> Floats:
        """Each gradient's root mean square, without its zeros: most of an embedding's is zero."""
        rows = self.table[self.layout.gradients]
        count, _, _, mean, std, l2, zeros, _, _ = rows.T
        sizes = l2 / np.sqrt(np.maximum(count - zeros, 1))
        known: Floats = np.where(np.isnan(sizes), np.hypot(mean, std), sizes)
        return known
