"""Small Estimators and their inputs."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
BATCH = 4
KERNEL, BIAS = "weights/hidden/kernel:0", "weights/hidden/bias:0"
KERNEL_GRADIENT = "gradients/hidden/kernelGrad"


def arrays(samples):
    generator = np.random.default_rng(0)
    return generator.normal(size=(samples, 5)).astype("float32"), generator.integers(3, size=samples)


def batches(count, *, short_by=0, shuffle=False):
    def input_fn():
        x, y = arrays(count * BATCH - short_by)
        data = tf.data.Dataset.from_tensor_slices(({"x": x}, y))
        return (data.shuffle(64) if shuffle else data).batch(BATCH)

    return input_fn


def descend(loss):
    return v1.train.GradientDescentOptimizer(0.5).minimize(loss, v1.train.get_global_step())


def adam(loss):
    return v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.get_global_step())


def seeded():
    """By the graph's seed, and by how many ops were made before it."""
    return v1.glorot_uniform_initializer()


def model_fn(features, labels, mode, params):
    activation = params.get("activation", tf.nn.relu)
    hidden = v1.layers.dense(features["x"], 6, activation, kernel_initializer=seeded(), name="hidden")
    if params.get("dropout") and mode == "train":
        hidden = tf.nn.dropout(hidden, 0.2)
    logits = v1.layers.dense(hidden, 3, kernel_initializer=seeded(), name="head")
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"logits": logits})
    loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == "eval":
        accuracy = v1.metrics.accuracy(labels, tf.argmax(logits, 1))
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})
    return tf.estimator.EstimatorSpec(mode, {"logits": logits}, loss, params.get("train", descend)(loss))


def config(folder, **settings):
    quick = {"save_summary_steps": 0, "log_step_count_steps": None, "checkpoint_save_graph_def": False}
    return tf.estimator.RunConfig(str(folder), tf_random_seed=0, **quick | settings)


def estimator(folder, settings=None, **params):
    return tf.estimator.Estimator(model_fn, config=config(folder, **settings or {}), params=params)


class Witness(tf.estimator.SessionRunHook):
    """Notes each train step's loss, and the variables before each run and after the last."""

    def __init__(self, on_step=lambda number: None):
        self.on_step, self.losses, self.variables = on_step, [], []

    def before_run(self, run_context):
        self.look(run_context.session)
        self.on_step(len(self.losses))
        return tf.estimator.SessionRunArgs(v1.get_collection("losses")[-1])

    def after_run(self, run_context, run_values):
        self.losses.append(float(run_values.results))

    def end(self, session):
        self.look(session)

    def look(self, session):
        self.variables.append(session.run({each.name: each for each in v1.trainable_variables()}))

    def change(self, name, step=0):
        return self.variables[step][name] - self.variables[step + 1][name]
