"""The CPU that evidence for diagnosis adds to an ordinary step, and to a summarised one."""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from unittest import mock

import otel_ml

os.environ.setdefault("OMP_NUM_THREADS", "1")
clock = time.perf_counter_ns


@contextmanager
def recording(**settings):
    with tempfile.TemporaryDirectory() as folder, otel_ml.init(out_dir=folder, quiet=True, **settings):
        yield


def cpu_of(action):
    start = time.process_time_ns()
    action()
    return time.process_time_ns() - start


def summarised(train, *places):
    """The median time that a summarised step spends in `charged`, which these modules have."""
    spent = []

    @contextmanager
    def charged(recorder):
        start = time.thread_time_ns()
        yield
        spent[-1] += time.thread_time_ns() - start

    patches = [mock.patch(f"otel_ml.adapters.{each}.charged", charged) for each in places]
    with recording(save_interval=1):
        for patch in patches:
            patch.start()
        for _ in range(15):
            spent.append(0)
            train()
        mock.patch.stopall()
    return statistics.median(spent)


def pytorch():
    import torch
    from transformer import BATCH, WORDS, Transformer

    from otel_ml.adapters.pytorch.private import next_node_number
    from otel_ml.adapters.pytorch.wrapping import Lead, Nesting

    model, tokens = Transformer(), torch.randint(WORDS, (BATCH, 16))
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens), tokens.flatten()).backward()
        optimizer.step()

    # It is too little to show in a step's time, so the trail's own lines are timed, with caches as cold.
    # Every other step times nothing, which is what the clock itself takes.
    nesting, spent = Nesting(Lead()), []

    def trail(module, inputs, output):
        start = clock()
        if len(spent) % 2:
            first = next_node_number()
            nesting.trail.append((id(module), first, next_node_number()))
        spent[-1] += clock() - start

    step, extra = statistics.median(cpu_of(train) for _ in range(15)), summarised(train, "evidence")
    for module in model.modules():
        module.register_forward_hook(trail)
    for _ in range(100):
        spent.append(0)
        train()
    return step, statistics.median(spent[::2]) - statistics.median(spent[1::2]), extra


def keras_on_tensorflow():
    import keras
    import numpy as np
    import tensorflow as tf
    from keras_overhead import DEPTH, TIMED

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    width, size = TIMED
    x, y = tf.constant(np.random.normal(size=(size, width)), "float32"), tf.constant(np.arange(size) % 10)
    hidden = [keras.layers.Dense(width, "relu") for _ in range(DEPTH)]
    model = keras.Sequential([keras.Input((width,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
    batches = iter(tf.data.Dataset.from_tensors((x, y)).repeat())

    def traced():
        model.make_train_function(force=True)
        model.train_on_batch(x, y)
        function = model.train_function
        return lambda: function(batches)

    with recording():
        probes = "otel_ml.adapters.keras.probes"
        with mock.patch(f"{probes}.is_training", bool), mock.patch(f"{probes}._sums", lambda _: None):
            bare = traced()
        probed = traced()
        pairs = [(cpu_of(bare), cpu_of(probed)) for _ in range(400)]
    extra = summarised(lambda: model.train_on_batch(x, y), "keras.sheet", "keras.capture")
    return statistics.median(a for a, _ in pairs), statistics.median(b - a for a, b in pairs), extra


def main():
    programs = {"pytorch": pytorch, "keras": keras_on_tensorflow}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=programs)
    only = parser.parse_args().only
    for name in [only] if only else programs:
        step, ordinary, extra = programs[name]()
        each = f"{ordinary / 1e3:+.0f} µs ({ordinary / step:+.2%}) on each"
        print(f"{name}: a step of {step / 1e6:.0f} ms, {each}, {extra / 1e6:+.1f} ms on a summarised one")


if __name__ == "__main__":
    main()
