"""Give many values at once to a histogram of the application's provider.

The API takes one value a call, at five times the cost of the component call that it measures. So where the
SDK's internals are as we know them, a batch is added to the buckets directly. Anywhere else, this declines.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource

from otel_ml.telemetry.aggregation import Values

_FIELDS = ("_lock", "_boundaries", "_record_min_max", "_value", "_sum", "_min", "_max")


def add(histogram: Any, attributes: Mapping[str, Any], values: Values) -> bool:
    """To series that the API has just recorded to. False if nothing was added."""
    return works() and _add(histogram, attributes, values)


@functools.cache
def works() -> bool:
    """Whether this SDK makes the same point of both ways."""
    reader, values = InMemoryMetricReader(), np.array([4.0, 5.0, 0.5, 64.0, 1e6])
    provider = MeterProvider([reader], Resource({}), shutdown_on_exit=False)
    try:
        histogram = provider.get_meter("probe").create_histogram("probe")
        for way in ("one by one", "at once"):
            for value in values.tolist()[: 1 if way == "at once" else None]:
                histogram.record(value, {"way": way})
        _add(histogram, {"way": "at once"}, values[1:])
        data: Any = reader.get_metrics_data()
        points = data.resource_metrics[0].scope_metrics[0].metrics[0].data.data_points
        one, other = ((each.count, each.sum, each.min, each.max, each.bucket_counts) for each in points)
        return one == other
    except Exception:
        return False
    finally:
        provider.shutdown()


def _add(histogram: Any, attributes: Mapping[str, Any], values: Values) -> bool:
    ordered, total = np.sort(values), values.sum().item()
    with ExitStack() as locks:
        try:
            targets = []
            for storage in list(histogram._measurement_consumer._reader_storages.values()):
                for match in storage._instrument_view_instrument_matches[histogram]:
                    locks.enter_context(match._lock)  # A delta reader forgets its series as it collects.
                    targets.append(_aggregation(match, attributes))
        except (AttributeError, LookupError):
            return False
        targets = [each for each in targets if type(each).__name__ != "_DropAggregation"]
        if not all(hasattr(each, field) for each in targets for field in _FIELDS):
            return False
        for each in targets:
            below = np.searchsorted(ordered, each._boundaries, "right")
            counts = np.diff(below, prepend=0, append=len(ordered)).tolist()
            with each._lock:
                each._value = [
                    sum(pair) for pair in zip(counts, each._value or [0] * len(counts), strict=True)
                ]
                each._sum += total
                if each._record_min_max:
                    each._min, each._max = (
                        min(each._min, ordered[0].item()),
                        max(each._max, ordered[-1].item()),
                    )
    return True


def _aggregation(match: Any, attributes: Mapping[str, Any]) -> Any:
    keys = match._view._attribute_keys
    kept = {key: value for key, value in attributes.items() if keys is None or key in keys}
    return [each for each in match._attributes_aggregation.values() if each._attributes == kept].pop()
