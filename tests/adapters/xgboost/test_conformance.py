import numpy as np
import xgboost

from tests.adapters.conformance import Conformance
from tests.adapters.xgboost.boosting import table


class Objective:
    """Runs the user's code in the middle of a round."""

    action = None

    def __call__(self, labels, predictions):
        Objective.action()
        return predictions - labels + np.random.normal(0, 0.01, len(labels)), np.ones(len(labels))


class TestXGBoost(Conformance):
    module = "xgboost"

    def build(self):
        return xgboost.XGBRegressor(objective=Objective(), max_depth=3, subsample=0.7, colsample_bynode=0.6)

    def train(self, model, steps, on_step=lambda number: None):
        rounds = iter(range(steps))
        Objective.action = lambda: on_step(next(rounds))
        x, y = table()
        model.set_params(n_estimators=steps).fit(x, y, eval_set=[(x, y)], verbose=False)
        return model.evals_result()["validation_0"]["rmse"]

    def weights(self, model):
        return {"model": np.frombuffer(model.get_booster().save_raw(), np.uint8)}

    def random_state(self):
        """XGBoost's generator cannot be read. The trees, which sample rows and columns, depend on it."""
        return xgboost.get_config()

    def patchable(self):
        callback = xgboost.callback
        return [xgboost, xgboost.training, xgboost.Booster, xgboost.XGBModel, callback.CallbackContainer]

    def test_weights_are_those_before_the_update(self, record):
        """Trees have no weights. As with smdebug, a step holds the model that its round left."""
        with record(collections="trees", save_interval=1) as recorded:
            self.train(self.build(), 2)
        assert [set(recorded.run.tensor("trees/Tree").value(step)) for step in (0, 1)] == [{0}, {0, 1}]
