"""Records LightGBM with otel-ml: a step for each boosting round, with its metrics and feature importances.

Install it with `pip install ./examples/lightgbm_adapter`, and then `otel-ml run` any script unchanged.
"""

import inspect
from functools import partial

import lightgbm
import numpy as np

import otel_ml


class LightGBMAdapter(otel_ml.Adapter):
    def instrument(self):
        # The scikit-learn estimators call `train` too.
        for name in ("train", "cv"):
            self.around(lightgbm, name, partial(self.training, inspect.signature(getattr(lightgbm, name))))
        self.around(lightgbm.Booster, "update", self.boosting)
        self.around(lightgbm.Booster, "eval_train", partial(timed, "evaluate"))
        self.around(lightgbm.Booster, "eval_valid", partial(timed, "evaluate"))

    def training(self, signature, *args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        self.save_hyperparameters(given["params"])
        with self.loop() as loop:
            rounds = Rounds(loop)
            before, after = self.contained(rounds.begin), self.contained(rounds.record)
            before.before_iteration = True
            before.order = after.order = float("-inf")  # Ahead of early stopping, which raises.
            yield {"callbacks": [before, after, *(given.get("callbacks") or ())]}
            save_importances(rounds.model)

    def boosting(self, booster, *args, **kwargs):
        """This joins the round of `train` or `cv`. In a program's own loop it is the round."""
        with self.loop() as loop:
            loop.begin_step()
            yield from timed("boost")


class Rounds:
    """The callbacks of one training."""

    def __init__(self, loop):
        self.loop, self.model = loop, None

    def begin(self, env):
        self.model = env.model
        self.loop.begin_step(number=env.iteration)

    def record(self, env):
        losses = []
        for data, metric, score, higher_is_better, *_ in env.evaluation_result_list or ():
            otel_ml.save_scalar(f"{data}-{metric}", score)
            if not higher_is_better:
                losses.append(score)
        if losses:
            otel_ml.save_scalar("loss", losses[0])  # The training set comes first, if it is evaluated.
        if self.loop.tensors_due:
            save_importances(env.model)


def save_importances(model):
    """A value for each feature. With `cv`, the mean over the folds."""
    for kind in ("split", "gain"):
        values = np.atleast_2d(model.feature_importance(kind)).mean(axis=0)
        otel_ml.save_tensor(f"feature_importance/{kind}", values, collection="feature_importance")


def timed(name, *args, **kwargs):
    with otel_ml.phase(name):
        yield
