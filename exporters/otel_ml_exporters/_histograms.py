"""An exponential histogram point as a tensor's Summary."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from opentelemetry.sdk.metrics.export import ExponentialHistogramDataPoint

from otel_ml.tensors import Buckets, Summary


def to_summary(point: ExponentialHistogramDataPoint, reductions: Mapping[str, float]) -> Summary:
    """The buckets are exact. A statistic that neither the point nor `reductions` has is estimated."""
    positive, negative = _trimmed(point.positive), _trimmed(point.negative)
    values = np.concatenate([_middles(positive, point.scale), -_middles(negative, point.scale), [0.0]])
    counts = np.array([*positive.bucket_counts, *negative.bucket_counts, point.zero_count], np.float64)
    values, shares = values[counts > 0], counts[counts > 0] / point.count
    least = _known(point.min, values.min(initial=math.inf))
    most = _known(point.max, values.max(initial=-math.inf))
    # In units of the largest value, so that squares neither overflow nor vanish.
    unit = max(abs(least), abs(most)) or 1.0
    with np.errstate(all="ignore"):
        values = values.clip(least, most) / unit
        centre = float(shares @ values)
        std = math.sqrt(shares @ (values - centre) ** 2) * unit
    mean = reductions.get("mean", _known(point.sum, centre * unit * point.count) / point.count)
    std = reductions.get("std", std)
    l2 = reductions.get("l2", math.hypot(mean, std) * math.sqrt(point.count))
    return Summary(
        point.count, least, most, mean, std, l2, point.zero_count, 0, 0, point.scale, positive, negative
    )


def _known(value: float | None, estimate: float) -> float:
    return float(estimate if value is None or not math.isfinite(value) else value)


def _trimmed(buckets: Any) -> Buckets:
    """The SDK pads its buckets with zeros."""
    filled = np.flatnonzero(buckets.bucket_counts).tolist()
    if not filled:
        return Buckets()
    return Buckets(
        buckets.offset + filled[0], tuple(map(int, buckets.bucket_counts[filled[0] : filled[-1] + 1]))
    )


def _middles(buckets: Buckets, scale: int) -> Any:
    exponents = (buckets.offset + np.arange(len(buckets.bucket_counts)) + 0.5) * 2.0**-scale
    return np.exp2(exponents.clip(-1022, 1023))
