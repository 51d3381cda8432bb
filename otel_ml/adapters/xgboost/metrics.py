"""A round's evaluation, under XGBoost's own names, such as `validation_0-logloss`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

History = Mapping[str, Mapping[str, Sequence[Any]]]  # By data set and metric, a score for each round.

_SPREAD = "-std"
_LOSS = re.compile(r"loss|nloglik|deviance|quantile|expectile|msle|mse|mae|mape|mphe", re.IGNORECASE)
_ERROR = re.compile(r"err", re.IGNORECASE)


def latest(history: History) -> dict[str, float]:
    """`cv` gives a mean and a deviation over the folds."""
    scores = {}
    for data, metrics in history.items():
        for metric, values in metrics.items():
            name, score = f"{data}-{metric}", values[-1]
            if isinstance(score, tuple):
                scores[name], scores[name + _SPREAD] = map(float, score)
            else:
                scores[name] = float(score)
    return scores


def is_loss(name: str) -> bool:
    """Whether it is known to fall as the model improves."""
    metric = name.partition("-")[2]
    return not metric.endswith(_SPREAD) and bool(_LOSS.search(metric) or _ERROR.search(metric))


@lru_cache(maxsize=64)
def main_loss(names: tuple[str, ...], training_set: str | None) -> str | None:
    """The training set's, or else the first set's. An error rate serves only if there is no smoother one."""

    def rank(name: str) -> tuple[bool, bool]:
        data, _, metric = name.partition("-")
        return data != training_set, not _LOSS.search(metric)

    return min(filter(is_loss, names), key=rank, default=None)
