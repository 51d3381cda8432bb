import keras
import numpy as np

from tests.adapters.conformance import Conformance
from tests.adapters.keras.models import data, layers


def keras_patchable():
    kinds = (keras.Model, keras.optimizers.LossScaleOptimizer, keras.metrics.Mean, keras.losses.Loss)
    bases = (base for kind in (*kinds, keras.callbacks.CallbackList) for base in kind.__mro__)
    return [base for base in dict.fromkeys(bases) if base.__module__.startswith("keras.")]


class EachBatch(keras.callbacks.Callback):
    """With the metrics reset before each batch, the loss that Keras reports is that batch's."""

    def __init__(self, on_step):
        super().__init__()
        self.on_step, self.losses = on_step, []

    def on_train_batch_begin(self, batch, logs=None):
        self.model.reset_metrics()
        self.on_step(batch)

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(logs["loss"])


class TestKeras(Conformance):
    module = "keras"

    def build(self):
        hidden, head = layers()
        model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dropout(0.2), head])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    def train(self, model, steps, on_step=lambda number: None):
        each = EachBatch(on_step)
        model.fit(*data(4 * steps), batch_size=4, verbose=0, callbacks=[each])
        return each.losses

    def weights(self, model):
        named = ((layer.name, each) for layer in model.layers for each in layer.weights)
        return {f"{layer}/weights/{layer}/{each.name}:0": np.array(each.numpy()) for layer, each in named}

    def random_state(self):
        return keras.ops.convert_to_numpy(keras.random.normal((2,))).tolist()

    def patchable(self):
        return keras_patchable()
