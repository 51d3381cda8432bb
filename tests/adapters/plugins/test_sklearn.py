"""A hook on a method that scikit-learn's own descriptor hides from some models."""

import pickle

from sklearn.neural_network import MLPClassifier

from otel_ml.testing import capture


def test_a_method_that_only_some_models_have_stays_so(site):
    site.install(
        """
        from sklearn.neural_network import MLPClassifier

        class Toy(otel_ml.Adapter):
            def instrument(self):
                self.around(MLPClassifier, "partial_fit", self.fitting)

            def fitting(self, model, *args, **kwargs):
                with otel_ml.step():
                    yield
                    otel_ml.save_scalar("seen", model.t_)
        """,
        name="sklearn.neural_network",
    )
    model = MLPClassifier(hidden_layer_sizes=2)
    with capture() as captured:
        assert not hasattr(MLPClassifier(solver="lbfgs"), "partial_fit")
        assert model.partial_fit([[0], [1]], [0, 1], classes=[0, 1]) is model
        assert pickle.loads(pickle.dumps(model.partial_fit)).__self__.t_ == 2
        MLPClassifier.partial_fit(model, [[0]], [0])
    assert captured.scalars() == {"seen": {0: 2, 1: 3}}
