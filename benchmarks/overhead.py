"""The CPU that the variable adds to an unchanged PyTorch script, beside two peers and two controls. Linux."""

import argparse
import statistics
import tempfile
from pathlib import Path

from paired import added_percent
from transformer import WARM_UP

import otel_ml

PROGRAM = Path(__file__).with_name("transformer.py")
OURS = "otel-ml, defaults (target 1%)"
ROWS = {
    "control: the same program": "nothing",
    "control: 500 µs planted": "planted",
    OURS: "nothing",
    "five OpenTelemetry spans by hand": "spans",
    "TensorBoard": "tensorboard",
}


def check(folder, steps):
    """No target is met by recording less."""
    run = otel_ml.open_run(folder)
    assert len(run.scalars("loss")[0]) == WARM_UP + steps
    assert set(run.step_table().phases) == {"data", "forward", "backward", "optimizer", "other"}
    assert len(run.tensor_names(collection="gradients")) == 51
    return run.tensor("gradient/Transformer_head.weight").steps()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--only", default="", help="run the rows whose names hold this")
    options = parser.parse_args()
    print(f"{'added CPU':36}{'median':>8}{'step':>9}  each pair of {options.steps} steps")
    for row, tool in ROWS.items():
        if options.only not in row:
            continue
        results = []
        for pair in range(options.pairs):
            with tempfile.TemporaryDirectory() as folder:
                on = {"OTEL_ML_ENABLED": "true", "OTEL_ML_OUT_DIR": folder, "OTEL_ML_QUIET": "true"}
                base = [PROGRAM, options.steps, "nothing"], {}
                other = [PROGRAM, options.steps, tool], on if row == OURS else {}
                results.append(added_percent(base, other, swap=pair % 2))
                note = f"  summarised {check(folder, options.steps)}" if row == OURS else ""
        added, seconds = zip(*results, strict=True)
        step = statistics.median(seconds) / options.steps * 1e3
        pairs = " ".join(f"{percent:+.2f}" for percent in sorted(added))
        print(f"{row:36}{statistics.median(added):+7.2f}%{step:6.1f} ms  {pairs}{note}", flush=True)


if __name__ == "__main__":
    main()
