"""Metrics built by hand, for what the SDK's instruments cannot produce."""

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

SCOPE = InstrumentationScope("test")
RESOURCE = Resource({})


def gauge(name, value, attributes=None, time=1):
    return export.Metric(name, "", "", export.Gauge([export.NumberDataPoint(attributes, None, time, value)]))


def exponential(name, attributes=None, time=1, **fields):
    empty = export.Buckets(0, [])
    defaults = {
        "scale": 3,
        "zero_count": 0,
        "positive": empty,
        "negative": empty,
        "flags": 0,
        "min": -1,
        "max": 1,
    }
    point = export.ExponentialHistogramDataPoint(attributes, time, time, **{**defaults, **fields})
    return export.Metric(
        name, "", "", export.ExponentialHistogram([point], export.AggregationTemporality.CUMULATIVE)
    )


def metrics_data(*metrics, resource=RESOURCE):
    return export.MetricsData(
        [export.ResourceMetrics(resource, [export.ScopeMetrics(SCOPE, metrics, "")], "")]
    )
