"""The CPU that the variable adds to XGBoost rounds of about 20 ms, beside two controls. Linux."""

import argparse
import statistics
import sys
import tempfile
import time

from paired import added_percent

WARM_UP = 20
OURS = "otel-ml, defaults (target 1%)"
ROWS = {"control: the same program": 0, "control: 500 µs planted": 500, OURS: 0}


def program(rounds, rows, planted):
    """One training, whose clock starts after the warm-up and stops once all is written."""
    import numpy as np
    import xgboost

    class Clock(xgboost.callback.TrainingCallback):
        def before_iteration(self, model, epoch, log):
            if epoch == WARM_UP:
                print("ready", flush=True)
                input()
                self.started = time.process_time()
            until = time.thread_time() + planted / 1e6
            while time.thread_time() < until:
                pass

    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows, 40))
    y = np.sin(x[:, :10]).sum(axis=1) + generator.standard_normal(rows) > 0
    train, valid = xgboost.DMatrix(x[2000:], y[2000:]), xgboost.DMatrix(x[:2000], y[:2000])
    parameters, clock = {"objective": "binary:logistic", "eta": 0.05, "nthread": 1}, Clock()
    evals = [(train, "train"), (valid, "valid")]
    xgboost.train(parameters, train, WARM_UP + rounds, evals=evals, callbacks=[clock], verbose_eval=False)
    if "otel_ml" in sys.modules:
        sys.modules["otel_ml"].shutdown()
    print(time.process_time() - clock.started)


def compare(row, options, swap):
    import otel_ml

    base = [__file__, "--rounds", options.rounds, "--rows", options.rows, "--program"]
    with tempfile.TemporaryDirectory() as folder:
        on = {"OTEL_ML_ENABLED": "true", "OTEL_ML_QUIET": "true", "OTEL_ML_OUT_DIR": folder}
        result = added_percent(([*base, 0], {}), ([*base, ROWS[row]], on if row == OURS else {}), swap)
        if row == OURS:  # No target is met by recording less.
            run = otel_ml.open_run(folder)
            assert len(run.scalars("valid-logloss")[0]) == WARM_UP + options.rounds
            assert set(run.step_table().phases) == {"boost", "evaluate", "other"}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--rows", type=int, default=100_000, help="of data, which set a round's length")
    parser.add_argument("--only", default="", help="run the rows whose names hold this")
    parser.add_argument("--program", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.program is not None:
        program(options.rounds, options.rows, options.program)
        return
    print(f"{'added CPU':36}{'median':>8}{'round':>9}  each pair of {options.rounds} rounds")
    for row in ROWS:
        if options.only in row:
            added, seconds = zip(*(compare(row, options, n % 2) for n in range(options.pairs)), strict=True)
            length = statistics.median(seconds) / options.rounds * 1e3
            pairs = " ".join(f"{percent:+.2f}" for percent in sorted(added))
            print(f"{row:36}{statistics.median(added):+7.2f}%{length:6.1f} ms  {pairs}", flush=True)


if __name__ == "__main__":
    main()
