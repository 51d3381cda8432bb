"""The CPU that the variable adds to an unchanged PyTorch script, beside two peers and two controls. Linux."""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from collector import live_backends
from paired import added_percent
from transformer import WARM_UP

import otel_ml

PROGRAM = Path(__file__).with_name("transformer.py")
OURS, LIVE = "otel-ml, defaults (target 1%)", "otel-ml to a Collector (target 1%)"
ON = {"OTEL_ML_ENABLED": "true", "OTEL_ML_QUIET": "true"}
ROWS = {
    "control: the same program": "nothing",
    "control: 500 µs planted": "planted",
    OURS: "nothing",
    LIVE: "nothing",
    "five OpenTelemetry spans by hand": "spans",
    "TensorBoard": "tensorboard",
}


def compare(options, tool, swap, variables):
    program = [PROGRAM, options.steps, options.length]
    return added_percent(([*program, "nothing"], {}), ([*program, tool], variables), swap)


def check(folder, steps):
    """No target is met by recording less."""
    run = otel_ml.open_run(folder)
    assert len(run.scalars("loss")[0]) == WARM_UP + steps
    assert set(run.step_table().phases) == {"data", "forward", "backward", "optimizer", "other"}
    assert len(run.tensor_names(collection="gradients")) == 51
    return run.tensor("gradient/Transformer_head.weight").steps()


def to_folder(measure, steps):
    with tempfile.TemporaryDirectory() as folder:
        return measure(ON | {"OTEL_ML_OUT_DIR": folder}), f"  summarised {check(folder, steps)}"


def to_collector(measure, steps):
    with live_backends() as (endpoint, prometheus):
        result = measure(ON | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint})
        time.sleep(1)  # For the Collector to pass the last request on.
        assert prometheus.value("sum(ml_step_duration_seconds_count)") == WARM_UP + steps
        assert prometheus.value("count(ml_tensor_gradients)") == 51
    return result, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--length", type=int, default=16, help="of a sequence, which sets a step's length")
    parser.add_argument("--only", default="", help="run the rows whose names hold this")
    options = parser.parse_args()
    print(f"{'added CPU':36}{'median':>8}{'step':>9}  each pair of {options.steps} steps")
    for row, tool in ROWS.items():
        if options.only not in row:
            continue
        results = []
        for pair in range(options.pairs):
            measure = partial(compare, options, tool, pair % 2)
            record = {OURS: to_folder, LIVE: to_collector}.get(row)
            result, note = record(measure, options.steps) if record else (measure({}), "")
            results.append(result)
        added, seconds = zip(*results, strict=True)
        step = statistics.median(seconds) / options.steps * 1e3
        pairs = " ".join(f"{percent:+.2f}" for percent in sorted(added))
        print(f"{row:36}{statistics.median(added):+7.2f}%{step:6.1f} ms  {pairs}{note}", flush=True)


if __name__ == "__main__":
    main()
