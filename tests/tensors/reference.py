"""What a summary should be, worked out slowly: buckets by the SDK, moments by exact arithmetic."""

import math
import warnings
from collections import Counter
from contextlib import contextmanager
from decimal import Decimal
from fractions import Fraction

import numpy as np
from opentelemetry.sdk.metrics._internal.exponential_histogram.mapping.logarithm_mapping import (
    LogarithmMapping,
)

from otel_ml.tensors import Buckets

sdk_index = LogarithmMapping(3).map_to_index


def exact_index(magnitude):
    """The `i` with 2**i < magnitude**8 <= 2**(i + 1), for a normal float."""
    numerator, denominator = magnitude.as_integer_ratio()
    return (numerator**8 - 1).bit_length() - (denominator**8).bit_length()


def buckets(magnitudes, index=sdk_index):
    counts = Counter(map(index, magnitudes))
    if not counts:
        return Buckets(0, [])
    return Buckets(min(counts), [counts[i] for i in range(min(counts), max(counts) + 1)])


def moments(values):
    """The mean, the standard deviation and the norm."""
    ratios = [value.as_integer_ratio() for value in values]
    unit, size = max(denominator for _, denominator in ratios), len(values)
    integers = [numerator * (unit // denominator) for numerator, denominator in ratios]
    total, squares = sum(integers), sum(integer * integer for integer in integers)
    std = Decimal(size * squares - total * total).sqrt() / (size * unit)
    return float(Fraction(total, size * unit)), float(std), float(Decimal(squares).sqrt() / unit)


def check(summary, array, index=sdk_index, tolerance=1e-11):
    with np.errstate(all="ignore"):
        values = np.asarray(array).astype(np.float64).ravel().tolist()
    finite = [value for value in values if math.isfinite(value)]
    assert summary.positive == buckets([value for value in finite if value > 0], index)
    assert summary.negative == buckets([-value for value in finite if value < 0], index)
    counts = (len(finite), finite.count(0), sum(map(math.isnan, values)), sum(map(math.isinf, values)), 3)
    assert (summary.count, *summary[6:10]) == counts
    integers = [summary.count, *summary[6:10], summary.positive.offset, *summary.positive.bucket_counts]
    assert set(map(type, integers)) == {int}
    assert set(map(type, summary[1:6])) == {float}
    if not finite:
        assert all(map(math.isnan, summary[1:5])) and summary.l2 == 0
        return
    assert (summary.min, summary.max) == (min(finite), max(finite))
    mean, std, l2 = moments(finite)
    assert math.isclose(summary.mean, mean, rel_tol=tolerance / 1e4, abs_tol=tolerance * std + 1e-323)
    assert math.isclose(summary.std, std, rel_tol=tolerance, abs_tol=1e-323 if std else 0)
    assert math.isclose(summary.l2, l2, rel_tol=tolerance, abs_tol=1e-321)


@contextmanager
def strictly():
    """Make every warning and floating-point condition an error."""
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        yield
