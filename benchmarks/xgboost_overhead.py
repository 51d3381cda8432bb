"""The CPU that the variable adds to XGBoost rounds of about 5 ms, beside two controls. Linux.

XGBoost's rounds wait on memory, so on a busy machine a pair can differ by more than the target. The last
column is steadier: it compares only the CPU spent outside XGBoost's C library, and so misses harm to caches.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

from paired import added_percent

OURS = "otel-ml, defaults (target 1%)"
ROWS = {"control: the same program": 0, "control: 50 µs planted": 50, OURS: 0}


def program(warm_up, rounds, rows, planted, outside_file):
    """One training, whose clock starts after the warm-up and stops once all is written."""
    import numpy as np
    import xgboost

    class Clock(xgboost.callback.TrainingCallback):
        def before_iteration(self, model, epoch, log):
            if epoch == warm_up:
                gc.collect()  # Or the one that the imports left due may fall to one side only.
                print("ready", flush=True)
                input()
                self.started, inside[0] = time.process_time(), 0
            until = time.thread_time() + planted / 1e6
            while time.thread_time() < until:
                pass

    def timed(function):
        def call(*arguments):
            started = time.thread_time()
            result = function(*arguments)
            inside[0] += time.thread_time() - started
            return result

        return call

    inside, library = [0], xgboost.core._LIB
    for name in ("XGBoosterUpdateOneIter", "XGBoosterEvalOneIter"):
        setattr(library, name, timed(getattr(library, name)))
    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows, 40))
    y = np.sin(x[:, :10]).sum(axis=1) + generator.standard_normal(rows) > 0
    train, valid = xgboost.DMatrix(x[1000:], y[1000:]), xgboost.DMatrix(x[:1000], y[:1000])
    parameters, clock = {"objective": "binary:logistic", "eta": 0.005, "nthread": 1}, Clock()
    evals = [(train, "train"), (valid, "valid")]
    xgboost.train(parameters, train, warm_up + rounds, evals=evals, callbacks=[clock], verbose_eval=False)
    if "otel_ml" in sys.modules:
        sys.modules["otel_ml"].shutdown()
    seconds = time.process_time() - clock.started
    Path(outside_file).write_text(str(seconds - inside[0]))
    print(seconds)


def compare(row, options, swap):
    import otel_ml

    base = [__file__, f"--warm-up={options.warm_up}", f"--rounds={options.rounds}", f"--rows={options.rows}"]
    with tempfile.TemporaryDirectory() as folder:
        out_dir, without, with_it = (Path(folder) / name for name in ("run", "without", "with"))
        on = {"OTEL_ML_ENABLED": "true", "OTEL_ML_QUIET": "true", "OTEL_ML_OUT_DIR": str(out_dir)}
        other = [*base, "--program", ROWS[row], with_it], on if row == OURS else {}
        added, seconds = added_percent(([*base, "--program", 0, without], {}), other, swap)
        outside = 100 * (float(with_it.read_text()) - float(without.read_text())) / seconds
        if row == OURS:  # No target is met by recording less.
            run = otel_ml.open_run(out_dir)
            for name in ("loss", "train-logloss", "valid-logloss", "batch_size"):
                assert run.scalars(name)[0].tolist() == list(range(options.warm_up + options.rounds))
            assert run.notes("importance")
            assert set(run.step_table().phases) == {"boost", "evaluate", "other"}
    return added, seconds, outside


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--warm-up", type=int, default=20, help="rounds; 300 leave out one-off costs")
    parser.add_argument("--rows", type=int, default=5000, help="of data, which set a round's length")
    parser.add_argument("--only", default="", help="run the rows whose names hold this")
    parser.add_argument("--program", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.program is not None:
        program(options.warm_up, options.rounds, options.rows, int(options.program[0]), options.program[1])
        return
    print(f"{'added CPU':36}{'median':>8}{'round':>9}  each pair of {options.rounds} rounds; outside C")
    for row in ROWS:
        if options.only in row:
            results = [compare(row, options, pair % 2) for pair in range(options.pairs)]
            added, seconds, outside = zip(*results, strict=True)
            length = statistics.median(seconds) / options.rounds * 1e3
            pairs = " ".join(f"{percent:+.2f}" for percent in sorted(added))
            pairs += f"; {statistics.median(outside):+.2f}%"
            print(f"{row:36}{statistics.median(added):+7.2f}%{length:6.1f} ms  {pairs}", flush=True)


if __name__ == "__main__":
    main()
