"""Components: the stages of a pipeline, each with its spans and its latency histogram.

declaring   what a component is called and measured by
calls       the hot path: one call's beginning and end
scopes      calls as blocks, streams and wrappers, for adapters and for `marker`, which is `component`
classes     which methods of a marked class, and of its subclasses, are timed
objects     what stands for a marked callable that is no plain function
ledger      a run's series, and the batches in which their calls are counted
tracing     which calls get spans
totals      a batch of calls becomes metrics and statistics
steps       a model's step inside a call
statistics  `stats` and `print_stats`, with `table`
"""

from otel_ml.recording.components.calls import Call, current
from otel_ml.recording.components.declaring import DURATION, Component, checked_buckets, checked_histogram
from otel_ml.recording.components.scopes import Block, Carried, Stream, record, timed

__all__ = [
    "DURATION",
    "Block",
    "Call",
    "Carried",
    "Component",
    "Stream",
    "checked_buckets",
    "checked_histogram",
    "current",
    "record",
    "timed",
]
