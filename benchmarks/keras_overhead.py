"""The CPU and memory that the variable adds to an unchanged Keras `fit` on TensorFlow. Linux.

The warm-up holds what is paid once: tracing, and optimising the function for ordinary steps.
"""

import argparse
import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from paired import added_percent

WARM_UP = 20
ON = {"OTEL_ML_ENABLED": "true", "OTEL_ML_QUIET": "true"}
TIMED, LARGE = (256, 128), (2048, 32)  # Each a width and a batch size. The large one is nearly all weights.
DEPTH = 4
# What malloc keeps of freed tensors would move the peak from run to run.
UNCACHED = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}


def planting(function, microseconds):
    def slower(iterator):
        until = time.thread_time() + microseconds / 1e6
        while time.thread_time() < until:
            pass
        return function(iterator)

    return slower


def train(steps, width, batch_size, xla, paired, planted):
    import keras
    import numpy as np
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, "relu") for _ in range(DEPTH)]
    model = keras.Sequential([keras.Input((width,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=bool(xla))
    samples = np.random.normal(size=(32, batch_size, width)).astype("float32")
    batches = tf.data.Dataset.from_tensor_slices((samples, np.random.randint(10, size=(32, batch_size))))
    model.fit(batches.repeat(), steps_per_epoch=WARM_UP, shuffle=False, verbose=0)
    if planted:
        model.train_function = planting(model.train_function, planted)
    if paired:
        gc.collect()  # Or the one that the imports left due may fall to one side only.
        print("ready", flush=True)
        sys.stdin.readline()
    started = time.process_time()
    model.fit(batches.repeat(), steps_per_epoch=steps, shuffle=False, verbose=0)
    if "otel_ml" in sys.modules:
        sys.modules["otel_ml"].shutdown()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, time.process_time() - started)


def check(folder, steps):
    """No target is met by recording less."""
    import otel_ml

    run = otel_ml.open_run(folder)
    for name in ("loss", "accuracy", "batch_size", "learning_rate"):
        assert run.scalars(name)[0].tolist() == list(range(WARM_UP + steps))
    assert (run.step_table().phases["data"] > 0).all()
    assert run.notes("units") and run.notes("updates")
    assert len(run.tensor_names(collection="gradients")) == 2 * (DEPTH + 1)
    return run.tensor("gradients/dense/kernelGrad").steps()


def cpu(options):
    program, results, note = [__file__, "--train", options.steps, *TIMED, int(options.xla), 1], [], ""
    for pair in range(options.pairs):
        with tempfile.TemporaryDirectory() as folder:
            variables = {} if options.control is not None else ON | {"OTEL_ML_OUT_DIR": folder}
            results.append(
                added_percent(([*program, 0], {}), ([*program, options.control or 0], variables), pair % 2)
            )
            if variables:
                note = f"; summarised {check(folder, options.steps)}"
    added, seconds = zip(*results, strict=True)
    step, pairs = statistics.median(seconds) / options.steps * 1e3, " ".join(f"{each:+.2f}" for each in added)
    what = "added CPU (target 1%)" if options.control is None else f"control, {options.control} µs planted"
    print(f"{what}: {statistics.median(added):+.2f}% of a {step:.1f} ms step; each pair: {pairs}{note}")


def memory(options):
    def peak(variables):
        command = [sys.executable, __file__, "--train", *map(str, (1, *LARGE, int(options.xla), 0, 0))]
        return float(subprocess.check_output(command, env=os.environ | UNCACHED | variables).split()[-2])

    off, added = [], []
    for _ in range(options.pairs):
        with tempfile.TemporaryDirectory() as folder:
            off.append(peak({}))
            added.append(peak(ON | {"OTEL_ML_OUT_DIR": folder}) - off[-1])
            check(folder, 1)
    weights, pairs = DEPTH * LARGE[0] ** 2 * 4 / 2**20, " ".join(f"{each:+.0f}" for each in sorted(added))
    print(f"peak memory with {weights:.0f} MiB of weights: {statistics.median(off):.0f} MiB off, ", end="")
    print(f"{statistics.median(added):+.0f} MiB on; each pair: {pairs}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--xla", action="store_true")
    parser.add_argument(
        "--control", type=int, metavar="µs", help="time it beside itself, with so much planted"
    )
    parser.add_argument("--only", choices=["cpu", "memory"])
    parser.add_argument("--train", type=int, nargs=6, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(*options.train)
    for measure in (cpu, memory):
        if options.only in (None, measure.__name__):
            measure(options)
    return None


if __name__ == "__main__":
    main()
