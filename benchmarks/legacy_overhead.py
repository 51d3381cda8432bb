"""The CPU that the variable adds to an Estimator or a Gluon loop. Run it in that framework's environment."""

import argparse
import statistics
import tempfile
import time

import numpy as np
from paired import added_percent

WARM_UP, BATCH, WIDTH = 20, 256, 512


def data():
    generator = np.random.default_rng(0)
    return generator.normal(size=(BATCH, WIDTH)).astype("float32"), generator.integers(10, size=BATCH)


def start():
    print("ready", flush=True)
    input()
    return time.process_time()


def estimator(steps):
    import tensorflow as tf

    class Clock(tf.estimator.SessionRunHook):
        number = 0

        def after_run(self, run_context, run_values):
            self.number += 1
            if self.number == WARM_UP:
                self.started = start()
            elif self.number == WARM_UP + steps:
                print(time.process_time() - self.started)

    tf.get_logger().setLevel("ERROR")
    x, y = data()
    with tempfile.TemporaryDirectory() as folder:
        columns = [tf.feature_column.numeric_column("x", shape=WIDTH)]
        model = tf.estimator.DNNClassifier([WIDTH] * 3, columns, folder, n_classes=10)
        model.train(lambda: tf.data.Dataset.from_tensors(({"x": x}, y)).repeat(WARM_UP + steps), [Clock()])


def mxnet(steps):
    from mxnet import autograd, gluon, nd

    net, criterion = gluon.nn.HybridSequential(), gluon.loss.SoftmaxCrossEntropyLoss()
    net.add(*(gluon.nn.Dense(WIDTH, "relu") for _ in range(3)), gluon.nn.Dense(10))
    net.initialize()
    trainer, (x, y) = gluon.Trainer(net.collect_params(), "sgd"), map(nd.array, data())
    for number in range(WARM_UP + steps):
        if number == WARM_UP:
            started = start()
        with autograd.record():
            loss = criterion(net(x), y)
        loss.backward()
        trainer.step(BATCH)
        nd.waitall()
    print(time.process_time() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["estimator", "mxnet"])
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--work", action="store_true", help="be the program that is measured")
    options = parser.parse_args()
    if options.work:
        {"estimator": estimator, "mxnet": mxnet}[options.framework](options.steps)
        return

    import otel_ml

    program, results = [__file__, options.framework, "--work", "--steps", options.steps], []
    for pair in range(options.pairs):
        with tempfile.TemporaryDirectory() as folder:
            on = {"OTEL_ML_ENABLED": "true", "OTEL_ML_QUIET": "true", "OTEL_ML_OUT_DIR": folder}
            results.append(added_percent((program, {}), (program, on), pair % 2))
            run = otel_ml.open_run(folder)
            assert len(run.scalars("loss")[0]) == WARM_UP + options.steps
            assert len(run.tensor_names(collection="gradients")) == 8
    added, seconds = zip(*results, strict=True)
    step, pairs = statistics.median(seconds) / options.steps * 1e3, [f"{each:+.2f}" for each in sorted(added)]
    print(f"{statistics.median(added):+.2f}% of a {step:.1f} ms step; each pair: {' '.join(pairs)}")


if __name__ == "__main__":
    main()
