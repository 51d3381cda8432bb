"""A component's call whose span is not kept, beside prometheus_client's timer and a stock span.

Process CPU time with every thread counted, up to and including the last write or flush. Rounds take turns.
Then resident memory over ten million calls, and the size of a busy service's folder under its cap.
"""

import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from contextvars import Context
from functools import partial
from pathlib import Path

import prometheus_client
import psutil
from opentelemetry import context, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider, sampling
from stock_spans import stock_provider

import otel_ml

ROUNDS, CALLS, STOCK_CALLS = 7, 500_000, 3000
MEMORY_CALLS = 10_000_000


def bare(value):
    return value


@otel_ml.component("stage")
class Stage:
    def __call__(self, value):
        return value


stage = otel_ml.component("stage")(bare)
histogram = prometheus_client.Histogram("stage_seconds", "A stage's duration.")
timed_by_prometheus = histogram.time()(bare)


def repeat(function, calls):
    for value in range(calls):
        function(value)


def seconds_each(function, calls, around=nullcontext):
    start = time.process_time()
    with around():
        repeat(function, calls)
    return (time.process_time() - start) / calls


@contextmanager
def to_folder(inside=nullcontext):
    with tempfile.TemporaryDirectory() as folder, otel_ml.init(folder, quiet=True), inside():
        yield


@contextmanager
def to_application(sampler, in_request):
    tracers, reader = TracerProvider(sampler), InMemoryMetricReader()
    with (
        otel_ml.init(tracer_provider=tracers, meter_provider=MeterProvider([reader]), quiet=True),
        tracers.get_tracer("benchmark").start_as_current_span("GET") if in_request else nullcontext(),
    ):
        yield
    (metrics,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    (durations,) = (each for each in metrics.metrics if each.name == "ml.component.duration")
    assert durations.data.data_points[0].count == otel_ml.stats()["stage"]["count"]


def ours(around, calls=CALLS, function=stage):
    seconds = seconds_each(function, calls, around)
    assert otel_ml.stats()["stage"]["count"] == calls
    return seconds


def in_new_requests(function, calls=CALLS):
    """As in a server, no two calls in a row are in one request. The cost of entering those is left out."""
    ids = range(1, 101)
    spans = [trace.NonRecordingSpan(trace.SpanContext(each, each, is_remote=False)) for each in ids]
    requests = [Context() for _ in ids]
    for request, span in zip(requests, spans, strict=True):
        request.run(context.attach, trace.set_span_in_context(span))

    def seconds(function, around):
        start = time.process_time()
        with around():
            for request in requests * (calls // len(requests)):
                request.run(function, 0)
        return time.process_time() - start

    timed = seconds(function, partial(to_application, sampling.ALWAYS_OFF, False))
    assert otel_ml.stats()["stage"]["count"] == calls
    return (timed - seconds(bare, nullcontext)) / calls + seconds_each(bare, calls)


def stock(calls=STOCK_CALLS):
    provider = stock_provider()
    traced = provider.get_tracer("benchmark").start_as_current_span("stage")(bare)
    start = time.process_time()
    repeat(traced, calls)
    provider.shutdown()
    return (time.process_time() - start) / calls


def speed():
    setups = {
        "otel-ml, to a folder": to_folder,
        "  as a stage of a pipeline": partial(to_folder, partial(otel_ml.component, "pipeline")),
        "otel-ml, the application's providers": partial(to_application, sampling.DEFAULT_ON, False),
        "  in a request that is sampled out": partial(to_application, sampling.ALWAYS_OFF, True),
    }
    cases = {
        "a stock SDK span": stock,
        "prometheus_client's Histogram.time()": partial(seconds_each, timed_by_prometheus, CALLS),
        **{name: partial(ours, around) for name, around in setups.items()},
        "  in a new such request each time": partial(in_new_requests, stage),
        "otel-ml on a class, to a folder": partial(ours, to_folder, function=Stage().__call__),
        "otel-ml before init": partial(seconds_each, stage, CALLS),
    }
    stock(1), [ours(around, 1) for around in setups.values()]  # Imports are no part of a call.
    rounds = [[case() for case in cases.values()] for _ in range(ROUNDS)]
    print(f"{'a decorated call':40}{'µs':>8}{'of a span':>12}{'of the timer':>14}")
    for column, name in enumerate(cases):
        each = statistics.median(row[column] for row in rounds) * 1e6
        of_span, of_timer = (statistics.median(row[column] / row[peer] for row in rounds) for peer in (0, 1))
        print(f"{name:40}{each:8.2f}{f'1/{1 / of_span:.0f}':>12}{of_timer:14.2f}")
    print(f"{'target':40}{'':8}{'1/25':>12}{1:14.2f}")


def memory():
    pipeline = otel_ml.component("pipeline")(lambda value: stage(value))
    resident = []
    with to_folder():
        for _ in range(10):
            repeat(pipeline, MEMORY_CALLS // 20)
            resident.append(psutil.Process().memory_info().rss / 1e6)
        assert sum(each["count"] for each in otel_ml.stats().values()) == MEMORY_CALLS
    print(f"\nresident MB after each million calls: {' '.join(f'{each:.1f}' for each in resident)}")


def folder_size(cap=2_000_000, calls=20_000):
    """Every call is traced, which makes in seconds what a service makes in an hour."""
    with tempfile.TemporaryDirectory() as folder:
        with otel_ml.init(folder, quiet=True, trace_interval=1, max_folder_size=cap):
            repeat(stage, calls)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    print(f"the folder after {calls:,} traced calls: {size / 1e6:.2f} MB (cap {cap / 1e6:.0f} MB)")


if __name__ == "__main__":
    parts = {"speed": speed, "memory": memory, "folder": folder_size}
    for part in sys.argv[1:] or parts:
        parts[part]()
