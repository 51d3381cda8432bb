"""A step with four phases that is marked by hand, beside the same five stock spans.

Process CPU time with every thread counted, up to and including the last write or flush. Rounds take turns.
"""

import statistics
import tempfile
import time

from stock_spans import stock_provider

import otel_ml

ROUNDS, OUR_STEPS, STOCK_STEPS = 7, 100_000, 2000


def ours(steps):
    for _ in range(steps):
        with otel_ml.step():
            with otel_ml.phase("data"):
                pass
            with otel_ml.phase("forward"):
                pass
            with otel_ml.phase("backward"):
                pass
            with otel_ml.phase("optimizer"):
                pass


def recorded(steps):
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        with otel_ml.init(folder, quiet=True):
            ours(steps)
        seconds = time.process_time() - start
        table = otel_ml.open_run(folder).step_table()
        assert len(table.steps) == steps and len(table.phases) == 5
    return seconds / steps


def before_init(steps):
    start = time.process_time()
    ours(steps)
    return (time.process_time() - start) / steps


def stock(steps):
    provider = stock_provider()
    span = provider.get_tracer("benchmark").start_as_current_span
    start = time.process_time()
    for number in range(steps):
        with span("train step", attributes={"ml.step": number}):
            for name in ("data", "forward", "backward", "optimizer"):
                with span(name):
                    pass
    provider.shutdown()
    return (time.process_time() - start) / steps


def main():
    recorded(1), stock(1)  # Imports are no part of a step.
    rounds = [(stock(STOCK_STEPS), recorded(OUR_STEPS), before_init(STOCK_STEPS)) for _ in range(ROUNDS)]
    spans, on, off = (statistics.median(column) * 1e6 for column in zip(*rounds, strict=True))
    print(f"{'a step with four phases':36}{'µs':>8}")
    print(f"{'five stock SDK spans':36}{spans:8.1f}")
    print(f"{'otel-ml (target 1/60)':36}{on:8.1f}  1/{spans / on:.0f}")
    print(f"{'otel-ml before init':36}{off:8.1f}")


if __name__ == "__main__":
    main()
