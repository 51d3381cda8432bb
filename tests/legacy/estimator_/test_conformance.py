import tempfile

import tensorflow as tf
from tensorflow.python.ops import gradients_util
from tensorflow_estimator.python.estimator.estimator import Estimator

import otel_ml
from tests.adapters.conformance import STEPS, Conformance
from tests.legacy.estimator_.models import Witness, adam, batches, estimator, v1
from tests.recorded import Recorded, python

FOLDERS = tempfile.TemporaryDirectory()


class TestEstimator(Conformance):
    module = "estimator"

    def build(self):
        return estimator(tempfile.mkdtemp(dir=FOLDERS.name), train=adam, dropout=True)

    def train(self, model, steps, on_step=lambda number: None):
        witness = Witness(on_step)
        model.train(batches(steps, shuffle=True), hooks=[witness])
        v1.summary.FileWriterCache.clear()  # Or a thread is left for each folder.
        return witness.losses

    def weights(self, model):
        names = [name for name in model.get_variable_names() if name.endswith(("kernel", "bias"))]
        return {f"weights/{name}:0": model.get_variable_value(name) for name in names}

    def random_state(self):
        return tf.random.get_global_generator().state.numpy().tolist()

    def patchable(self):
        return [Estimator, v1.train.MonitoredSession, v1.train.Saver, gradients_util]

    def test_weights_are_those_before_the_update(self, record):
        """An Estimator has no weights to ask for until it has trained."""
        model = self.build()
        self.train(model, 2)
        before = self.weights(model)
        with record() as recorded:
            self.train(model, 2)
        assert len(before) == 4
        for name, array in before.items():
            assert recorded.summary(name, step=2) == otel_ml.summarize(array)

    def test_the_variable_alone_records_it(self, tmp_path):
        """TensorFlow's own lines on stderr are wider than ours may be."""
        script = """
            from tests.legacy.estimator_.test_conformance import TestEstimator
            print(TestEstimator().outcome()[0])
        """
        result = python(script, tmp_path, OTEL_ML_ENABLED="true")
        (folder,) = (tmp_path / "otel-ml-runs").iterdir()
        assert result.stdout.strip() == str(self.outcome()[0]) == str(Recorded(folder).values("loss"))
        assert f"{STEPS} train" in result.stderr
