"""Into an environment that has a framework already. uv puts that there from its cache, and pip adds us."""

from importlib import metadata

import pytest

from requirements.install import OWN_VERSION, install
from tests.install import usage
from tests.recorded import Recorded

TORCH = f"""
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range({usage.STEPS}):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""
TENSORFLOW = f"""
import numpy as np
import tensorflow as tf

model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.random.rand({usage.STEPS} * 8, 4), np.zeros({usage.STEPS} * 8), batch_size=8, verbose=0)
"""
# The `fit` of Keras 2 is not recorded.
OLD_TENSORFLOW = f"""
import tensorflow as tf

model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1)])
optimizer = tf.keras.optimizers.SGD()
for _ in range({usage.STEPS}):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(tf.ones((8, 4))) ** 2)
    optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))
"""


def as_installed_here(package):
    (name,) = set(metadata.packages_distributions()[package])
    return f"{name}=={metadata.version(name)}"


def assert_it_is_recorded(environment, script, receiver):
    environment.write("train.py", script)
    variables = {"OTEL_ML_OUT_DIR": "run", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint}
    environment.run("python", "train.py", OTEL_ML_ENABLED="true", **variables)
    assert usage.steps_in(environment, "run") == usage.STEPS
    assert Recorded(environment.work / "run").run.tensor_names(collection="gradients")
    assert receiver.points("ml.tensor.weights") and receiver.spans


@pytest.mark.parametrize(
    ("package", "script"), [("torch", TORCH), ("tensorflow", TENSORFLOW)], ids=["torch", "tf"]
)
def test_a_plain_install_changes_nothing_that_is_there(new_environment, wheel, receiver, package, script):
    environment = new_environment(OWN_VERSION)
    install(environment.python, as_installed_here(package))
    before = environment.versions()
    environment.install(wheel)
    assert before <= environment.versions()

    found = environment.json("doctor")
    assert found["frameworks"][package]["adapter"] == "on" and found["broken_pins"] == []
    assert_it_is_recorded(environment, script, receiver)


def test_beside_a_tensorflow_that_caps_protobuf(new_environment, wheel, receiver):
    environment = new_environment("3.11")
    install(environment.python, "tensorflow-cpu==2.15.1")
    before = environment.versions()
    environment.write("pins.txt", "\n".join(before))
    environment.install(wheel, "--constraint", "pins.txt")
    assert before <= environment.versions() and environment.json("doctor")["broken_pins"] == []
    assert_it_is_recorded(environment, OLD_TENSORFLOW, receiver)

    # Without the pins, pip does not look at what TensorFlow requires.
    environment.pip(
        "uninstall", "--yes", *(pin.partition("==")[0] for pin in environment.versions() - before)
    )
    environment.install(wheel)
    (complaint,) = environment.json("doctor")["broken_pins"]
    assert "needs protobuf<5" in complaint
    environment.run("sh", "-c", complaint.partition("Try: ")[2])
    assert environment.json("doctor")["broken_pins"] == []
    receiver.metrics.clear()
    assert_it_is_recorded(environment, OLD_TENSORFLOW, receiver)
