"""smdebug's reductions. Unlike a summary's statistics, they let NaN and Inf through, as NumPy does."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from otel_ml.tensors._host import summarize_values
from otel_ml.tensors._sources import values_of
from otel_ml.tensors._uncompiled import uncompiled
from otel_ml.tensors._values import Values
from otel_ml.tensors.summary import Summary

NAMES = ("min", "max", "mean", "std", "variance", "sum", "prod", "l1", "l2")


@uncompiled
def reduce(array: object, names: Iterable[str]) -> dict[str, float]:
    """Compute reductions by name. The prefix `abs_` applies one to the absolute values."""
    names = list(names)
    for name in names:
        if name.removeprefix("abs_") not in NAMES:
            raise ValueError(f"unknown reduction {name!r}: use {', '.join(NAMES)}, or one of them after abs_")
    with values_of(array) as values:
        signed = _Reductions(values)
        absolute = _Reductions(values._replace(chunks=lambda: map(np.abs, values.doubles())))
        results: dict[str, float] = {}
        for name in names:
            source = absolute if name.startswith("abs_") or name == "l1" else signed
            results[name] = getattr(source, name.removeprefix("abs_").replace("l1", "sum"))
        return results


class _Reductions:
    """Reads the values only for what is asked, and takes from one summary all that it can tell."""

    def __init__(self, values: Values) -> None:
        self._values = values

    @cached_property
    def _summary(self) -> Summary:
        return summarize_values(self._values)

    @property
    def _finite(self) -> bool:
        return not (self._summary.nan_count or self._summary.inf_count)

    @property
    def min(self) -> float:
        return self._summary.min if self._finite else self._fold(np.minimum, math.inf)

    @property
    def max(self) -> float:
        return self._summary.max if self._finite else self._fold(np.maximum, -math.inf)

    @property
    def mean(self) -> float:
        return self._summary.mean if self._finite else self.min + self.max

    @property
    def std(self) -> float:
        return self._summary.std if self._finite else math.nan

    @property
    def variance(self) -> float:
        return self.std * self.std

    @property
    def l2(self) -> float:
        if self._finite:
            return self._summary.l2
        return math.nan if self._summary.nan_count else math.inf

    @property
    def sum(self) -> float:
        return self._fold(np.add, 0.0) * self._values.repeats

    @property
    def prod(self) -> float:
        # Zeros go first, or an overflow on the way to them would turn the product into NaN.
        product = self._fold(np.multiply, 0.0 if self._summary.zero_count else 1.0)
        return float(np.float64(product) ** self._values.repeats)

    def _fold(self, operation: np.ufunc, start: float) -> float:
        result = operation(start, 0.0) if self._values.zeros else start
        for chunk in self._values.doubles():
            result = operation.reduce(chunk, initial=result)
        return float(result)
