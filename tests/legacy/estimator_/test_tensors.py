"""Weights, gradients and the graph's own tensors."""

import numpy as np
import pytest
import tensorflow as tf

import otel_ml
from otel_ml import Collection
from tests.legacy.estimator_.models import (
    BATCH,
    BIAS,
    KERNEL,
    KERNEL_GRADIENT,
    Witness,
    adam,
    arrays,
    batches,
    config,
    descend,
    estimator,
    seeded,
    v1,
)
from tests.smdebug_oracle import read_with_smdebug

legacy = tf.keras.optimizers.legacy


def counted(*updates):
    with tf.control_dependencies(tf.nest.flatten(updates)):
        return v1.train.get_global_step().assign_add(1)


def clipped(loss):
    variables = v1.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 1e-3)
    return counted(
        v1.train.MomentumOptimizer(0.1, 0.9).apply_gradients(zip(gradients, variables, strict=True))
    )


def keras_clipped(loss):
    return counted(legacy.RMSprop(0.1, clipnorm=1e-3).get_updates(loss, v1.trainable_variables()))


def by_hand(loss):
    variables = v1.trainable_variables()
    pairs = zip(variables, tf.gradients(loss, variables), strict=True)
    return counted([each.assign_sub(gradient, read_value=False) for each, gradient in pairs])


def scaled(loss):
    optimizer = v1.mixed_precision.MixedPrecisionLossScaleOptimizer(v1.train.AdamOptimizer(), "dynamic")
    return optimizer.minimize(loss, v1.train.get_global_step())


def towers(loss):
    variables = v1.trainable_variables()
    halves = [tf.gradients(loss / 2, variables) for _ in range(2)]
    pairs = [(a + b, each) for a, b, each in zip(*halves, variables, strict=True)]
    return counted(v1.train.AdagradOptimizer(0.1).apply_gradients(pairs))


@pytest.fixture(scope="module")
def first_gradients(tmp_path_factory):
    """From how far plain descent moves."""
    witness = Witness()
    estimator(tmp_path_factory.mktemp("model")).train(batches(1), hooks=[witness])
    return {name: witness.change(name) / 0.5 for name in witness.variables[0]}


@pytest.mark.parametrize("train", [descend, clipped, keras_clipped, by_hand, scaled, towers])
def test_gradients_are_unscaled_and_unclipped(record, tmp_path, first_gradients, train):
    with record(collections=["gradients"]) as recorded:
        estimator(tmp_path, train=train).train(batches(1))
    for name, expected in first_gradients.items():
        value = recorded.run.tensor(f"gradients/{name[:-2]}Grad").value(0, "train")
        np.testing.assert_allclose(value, expected, atol=1e-6)
    norm = np.sqrt(sum((each**2).sum() for each in first_gradients.values()))
    assert recorded.values("grad_norm") == pytest.approx([norm], rel=1e-4)


def test_keras_layers_under_a_tape(record, tmp_path):
    def model_fn(features, mode):
        layer = tf.keras.layers.Dense(2, name="hidden")
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(features["x"]) ** 2)
        pairs = list(zip(tape.gradient(loss, layer.weights), layer.weights, strict=True))
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, train_op=counted(legacy.SGD(0.5).apply_gradients(pairs))
        )

    witness = Witness()
    with record(collections=["gradients"]) as recorded:
        model = tf.estimator.Estimator(model_fn, config=config(tmp_path))
        model.train(lambda: batches(2)().map(lambda x, y: x), hooks=[witness])
    gradient = recorded.run.tensor(KERNEL_GRADIENT).value(0, "train")
    np.testing.assert_allclose(gradient * 0.5, witness.change("hidden/kernel:0"), atol=1e-6)
    assert recorded.values("learning_rate") == [0.5, 0.5]
    assert recorded.counts == {"train": 2}


def test_a_keras_model_made_into_an_estimator(record, tmp_path):
    layers = [tf.keras.Input(5, name="x"), tf.keras.layers.Dense(3, "softmax", name="hidden")]
    model = tf.keras.Sequential(layers)
    kernel = model.get_weights()[0]
    model.compile(legacy.SGD(0.5), "sparse_categorical_crossentropy")
    with record() as recorded:
        tf.keras.estimator.model_to_estimator(model, config=config(tmp_path)).train(batches(2))
    assert recorded.counts == {"train": 2}
    assert recorded.summary(KERNEL) == otel_ml.summarize(kernel)
    assert recorded.summary(KERNEL_GRADIENT).l2 > 0


def test_a_canned_estimator_with_sparse_gradients(record, tmp_path):
    def input_fn():
        return tf.data.Dataset.from_tensors(({"id": [[1], [1], [4]], "x": [[0.5], [1.0], [2.0]]}, [0, 0, 1]))

    ids = tf.feature_column.categorical_column_with_identity("id", 6)
    model = tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=[ids],
        linear_optimizer=lambda: legacy.SGD(0.5),
        dnn_feature_columns=[
            tf.feature_column.embedding_column(ids, 3),
            tf.feature_column.numeric_column("x"),
        ],
        dnn_hidden_units=[4],
        dnn_optimizer=lambda: legacy.SGD(0.5),
        config=config(tmp_path),
    )
    witness = Witness()
    with record(collections="all") as recorded:
        model.train(input_fn, hooks=[witness])
        model.evaluate(input_fn)
    assert recorded.counts == {"train": 1, "eval": 1}
    assert recorded.values("batch_size") == [3]
    assert len(witness.variables[0]) == 7
    for name in witness.variables[0]:
        value = recorded.run.tensor(f"gradients/{name[:-2]}Grad").value(0, "train")
        np.testing.assert_allclose(value * 0.5, witness.change(name), atol=1e-6)


def test_a_regex_chooses_among_the_tensors_that_a_step_computes(record, tmp_path):
    wanted = Collection("relu", include_regex=["^hidden/Relu", "Initializer", "^save/"])
    with record(collections=[wanted, "weights", "biases"]) as recorded:
        estimator(tmp_path).train(batches(1))
    run = recorded.run
    assert run.tensor_names(collection="relu") == ["hidden/Relu:0"]
    kernel, bias = (run.tensor(name).value(0, "train") for name in (KERNEL, BIAS))
    expected = np.maximum(arrays(BATCH)[0] @ kernel + bias, 0)
    np.testing.assert_allclose(run.tensor("hidden/Relu:0").value(0, "train"), expected, atol=1e-6)


def test_branches_and_loops_survive_saving_everything(record, tmp_path):
    def train(loss):
        _, longer = v1.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, x * 1.5), (0, loss))
        return descend(v1.cond(longer > 0, lambda: longer, lambda: -longer))

    v1.disable_control_flow_v2()
    try:
        with record(collections=["gradients"], include_regex=".") as recorded:
            estimator(tmp_path, train=train).train(batches(1))
    finally:
        v1.enable_control_flow_v2()
    assert recorded.summary(KERNEL_GRADIENT).l2 > 0


def test_fused_ops_round_as_they_did(record, tmp_path):
    def model_fn(features, labels, mode):
        def dense(x, units, activation=None):
            return v1.layers.dense(x, units, activation, kernel_initializer=seeded())

        hidden = v1.layers.batch_normalization(dense(features["x"], 64, tf.nn.gelu), training=True)
        hidden = dense(hidden, 64, tf.nn.relu)
        loss = v1.losses.sparse_softmax_cross_entropy(labels, dense(hidden * tf.sigmoid(hidden), 3))
        loss += 1e-3 * tf.add_n([tf.nn.l2_loss(each) for each in v1.trainable_variables()])
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=adam(loss))

    def weights(name):
        witness = Witness()
        tf.estimator.Estimator(model_fn, config=config(tmp_path / name)).train(batches(6), hooks=[witness])
        return witness.variables[-1]

    with record(collections="all", save_interval=1):
        on = weights("on")
    np.testing.assert_equal(on, weights("off"))


def test_watch_names_an_estimator(record, tmp_path):
    model = estimator(tmp_path)
    with record() as recorded:
        otel_ml.watch(model, "student")
        model.train(batches(1))
    names = set(recorded.run.tensor_names())
    assert {"weights/student/hidden/kernel:0", "gradients/student/hidden/kernelGrad"} < names


def test_smdebug_reads_the_run(record, tmp_path):
    chosen = ["weights", "biases", "gradients", "inputs", "outputs", "layers", "optimizer_variables"]
    model, witness = estimator(tmp_path, train=adam), Witness()
    with record(collections=chosen, save_interval=2) as recorded:
        model.train(batches(3), hooks=[witness])
        model.evaluate(batches(1))
    seen = read_with_smdebug(recorded.folder)
    members = {name: each["tensor_names"] for name, each in seen["collections"].items()}
    assert (seen["steps"]["TRAIN"], seen["steps"]["EVAL"]) == ([0, 2], [0])
    assert members["weights"] == ["weights/head/kernel:0", KERNEL]
    assert members["biases"] == ["weights/head/bias:0", BIAS]
    assert members["gradients"] == [
        f"gradients/{layer}/{kind}Grad" for layer in ("head", "hidden") for kind in ("bias", "kernel")
    ]
    assert members["losses"] == ["loss"]
    assert members["inputs"] == ["inputs/x", "labels"]
    assert members["outputs"] == ["outputs/logits"]
    assert members["layers"] == ["head/BiasAdd:0", "hidden/Relu:0"]
    assert "optimizer/hidden/kernel/Adam:0" in members["optimizer_variables"]
    losses = [each["value"]["sum"] for each in seen["tensors"]["loss"] if each["mode"] == "TRAIN"]
    assert losses == pytest.approx(witness.losses[::2])
    expected = witness.variables[2]["hidden/kernel:0"].sum()
    assert seen["tensors"][KERNEL][1]["value"]["sum"] == pytest.approx(expected, abs=1e-5)
