"""Boosting with XGBoost, and a pipeline of components."""

import time

import numpy as np
import xgboost
from sklearn import datasets

import otel_ml

from .cases import named, require, require_health, require_overfit


def _table(kind, draw):
    seed = draw.getrandbits(31)
    if kind == "boosting":
        x, y = datasets.make_classification(3000, draw.randrange(10, 30), n_informative=6, random_state=seed)
    else:
        x, y = datasets.load_breast_cancer(return_X_y=True)
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(y))
    return x[order], y[order], generator


def _boost(x, y, rounds, **parameters):
    names, cut = [f"column_{index}" for index in range(x.shape[1])], len(y) * 3 // 4
    parts = (slice(cut), slice(cut, None))
    train, held = (xgboost.DMatrix(x[each], y[each], feature_names=names) for each in parts)
    history, parameters = {}, {"objective": "binary:logistic", "nthread": 1, **parameters}
    evals = [(train, "train"), (held, "validation")]
    booster = xgboost.train(parameters, train, rounds, evals=evals, evals_result=history, verbose_eval=False)
    return booster, history["train"]["logloss"], history["validation"]["logloss"]


def plain(kind, draw):
    x, y, _ = _table(kind, draw)
    require_health(*_boost(x, y, draw.randrange(40, 150), eta=0.05, max_depth=4, subsample=0.8)[1:])


def real_data(kind, draw):
    plain("cancer", draw)


def leaked_label(kind, draw):
    x, y, generator = _table(kind, draw)
    column = draw.randrange(x.shape[1])
    x[:, column] = y + generator.normal(0, draw.uniform(0.05, 0.2), len(y))
    gains = _boost(x, y, draw.randrange(20, 120), eta=0.1, max_depth=4)[0].get_score(
        importance_type="total_gain"
    )
    require(gains[f"column_{column}"] > 0.9 * sum(gains.values()), "the feature does not dominate")
    return named(f"column_{column}")


def deep_trees_on_noise(kind, draw):
    x, y, generator = _table(kind, draw)
    y = np.where(generator.random(len(y)) < 0.3, 1 - y, y)
    require_overfit(*_boost(x[:1200], y[:1200], 200, eta=0.3, max_depth=8)[1:])
    return named("loss", "validation-logloss")


STAGES = {"tokenizer": 0.001, "encoder": 0.008, "ranker": 0.003}


def _serve(draw, stalls):
    """`stalls` gives a stage's further seconds in a request."""

    def stage(name):
        return otel_ml.component(name)(
            lambda n: time.sleep(STAGES[name] * draw.uniform(0.7, 1.5) + stalls(name, n))
        )

    stages = [stage(name) for name in STAGES]
    pipeline = otel_ml.component("pipeline")(lambda n: [each(n) for each in stages])
    for request in range(250):
        pipeline(request)


def cold_start(kind, draw):
    _serve(draw, lambda name, request: 0.5 * (name == "encoder" and not request))


def long_tail(kind, draw):
    slow, seconds = draw.choice(list(STAGES)), draw.uniform(0.2, 0.3)
    requests = set(draw.sample(range(250), draw.randrange(10, 18)))
    _serve(draw, lambda name, request: seconds * (name == slow and request in requests))
    return named(slow)


CASES = [
    (None, plain, 2, "boosting"),
    (None, real_data, 1, "boosting"),
    (None, cold_start, 1, "pipeline"),
    ("feature_dominance", leaked_label, 3, "boosting"),
    ("overfit", deep_trees_on_noise, 1, "boosting"),
    ("slow_component", long_tail, 2, "pipeline"),
]
