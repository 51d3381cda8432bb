"""Any array's statistics and exact OpenTelemetry exponential histogram."""

from otel_ml.tensors._cores import cpu_time_ns
from otel_ml.tensors._glance import Glance, glance, summarize_glanced
from otel_ml.tensors._host import kernel_name
from otel_ml.tensors._inspect import has_data, is_shard, shape_of, to_numpy
from otel_ml.tensors._reduce import reduce
from otel_ml.tensors._summarize import Pending, summarize, summarize_later
from otel_ml.tensors.summary import Buckets, Summary, merge

__all__ = [
    "Buckets",
    "Glance",
    "Pending",
    "Summary",
    "cpu_time_ns",
    "glance",
    "has_data",
    "is_shard",
    "kernel_name",
    "merge",
    "reduce",
    "shape_of",
    "summarize",
    "summarize_glanced",
    "summarize_later",
    "to_numpy",
]
