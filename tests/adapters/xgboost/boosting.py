"""Small data and trainings that the tests share."""

import numpy as np
import xgboost

FEATURES = ["radius", "mass", "weight", "noise"]
BINARY = {"objective": "binary:logistic", "max_depth": 2, "eta": 0.3, "eval_metric": ["auc", "logloss"]}


def table(rows=120, seed=0, classes=2):
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((rows, len(FEATURES)))
    score = x[:, 0] - x[:, 1] + x[:, 2] / 2 + generator.standard_normal(rows) / 2
    return x, np.digitize(score, np.quantile(score, np.arange(1, classes) / classes))


def matrix(rows=120, seed=0, classes=2):
    return xgboost.DMatrix(*table(rows, seed, classes), feature_names=FEATURES)


def train(rounds=4, parameters=BINARY, classes=2, **options):
    """The booster, and what XGBoost itself logged."""
    data, log = matrix(classes=classes), {}
    options.setdefault("evals", [(data, "train"), (matrix(40, 1, classes), "valid")])
    return xgboost.train(parameters, data, rounds, evals_result=log, verbose_eval=False, **options), log


class Act(xgboost.callback.TrainingCallback):
    """Calls `action(round)` at one moment of each round. A true result stops the training."""

    def __init__(self, moment, action):
        setattr(self, moment, lambda model, epoch, log: action(epoch))
