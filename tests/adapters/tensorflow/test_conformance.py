import keras
import tensorflow as tf

from otel_ml.adapters.tensorflow import private
from tests.adapters.conformance import Conformance
from tests.adapters.keras.models import data


class Line(tf.Module):
    def __init__(self):
        super().__init__()
        self.weight = tf.Variable(tf.random.normal((4, 1)), name="weight")
        self.bias = tf.Variable([0.5], name="bias")

    def __call__(self, x):
        return tf.nn.dropout(x, 0.2) @ self.weight + self.bias


class TestEager(Conformance):
    module = "tensorflow"
    compiled = staticmethod(lambda function: function)

    def build(self):
        tf.random.set_seed(0)
        return Line()

    def train(self, model, steps, on_step=lambda number: None):
        optimizer, losses = keras.optimizers.SGD(0.1), []

        @self.compiled
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
                if tf.executing_eagerly():
                    on_step(len(losses))
            optimizer.apply_gradients(zip(tape.gradient(loss, model.variables), model.variables, strict=True))
            return loss

        for x, y in tf.data.Dataset.from_tensor_slices(data(4 * steps)).shuffle(100).batch(4):
            if hasattr(step, "python_function"):
                on_step(len(losses))
            losses.append(float(step(x, y)))
        return losses

    def weights(self, model):
        return {f"weights/{each.name}": each.numpy() for each in model.variables}

    def random_state(self):
        return tf.random.normal((2,)).numpy().tolist()

    def patchable(self):
        hidden = (
            private.Function,
            private.ConcreteFunction,
            private.FunctionType,
            private.func_graph,
            private.Iterator,
        )
        return [tf.GradientTape, tf.distribute.Strategy, tf.summary, *hidden]


class TestCompiled(TestEager):
    compiled = staticmethod(tf.function)
