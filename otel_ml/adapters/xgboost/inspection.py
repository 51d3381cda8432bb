"""The collections that are computed from a booster: their tensors' names, and then their values.

The booster is only ever asked. A copy or a slice of it would seed XGBoost's generator anew.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from otel_ml._faults import warn_once
from otel_ml.adapters.xgboost import trees
from otel_ml.collections import CollectionKeys as Keys

MAX_SHAP_BYTES = 2**30
MAX_REPEATED_BYTES = 2**26  # Of the SHAP matrix, under all the features' names together.
BIAS = "bias"

_IMPORTANCES = ("weight", "gain", "cover", "total_gain", "total_cover")
_LARGEST = 10
_RATES = ("eta", "learning_rate")

Named = Iterator[tuple[str, Any]]


class Subject(NamedTuple):
    """A booster, of which `cv` has one for each fold."""

    booster: Any
    predicted: Any  # The data for predictions and labels,
    explained: Any  # and for SHAP values.


class Source(NamedTuple):
    collection: str
    names: Iterable[str]  # That it may have.
    values: Callable[[], Named]


class Inspection:
    """Of one round. Nothing is computed until a source's `values` are taken."""

    def __init__(self, subjects: list[Subject], parameters: Mapping[str, Any]) -> None:
        self._subjects, self._parameters = subjects, parameters
        self._booster = subjects[0].booster

    def sources(self) -> list[Source]:
        importances = (f"{kind}/{each}" for kind in _IMPORTANCES for each in self._features)
        return [
            _source(Keys.HYPERPARAMETERS, self._parameters, self._hyperparameters),
            Source(Keys.PREDICTIONS, [Keys.PREDICTIONS], self._predictions),
            Source(Keys.LABELS, [Keys.LABELS], self._labels),
            _source(Keys.FEATURE_IMPORTANCE, importances, self._importances),
            _source(Keys.AVERAGE_SHAP, self._contributors(), self._average_shap),
            _source(Keys.FULL_SHAP, self._contributors(), self._full_shap),
            _source(Keys.TREES, trees.COLUMNS, self._trees),
        ]

    @cached_property
    def _features(self) -> list[str]:
        return self._booster.feature_names or [f"f{index}" for index in range(self._booster.num_features())]

    def _contributors(self) -> Iterator[str]:
        yield from self._features
        yield self._bias

    @cached_property
    def _bias(self) -> str:
        return f"{BIAS}_term" if BIAS in self._features else BIAS

    def is_bias_term(self, name: str) -> bool:
        return name in (f"{Keys.AVERAGE_SHAP}/{self._bias}", f"{Keys.FULL_SHAP}/{self._bias}")

    @cached_property
    def _config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(self._booster.save_config())["learner"]
        return config

    @property
    def _is_linear(self) -> bool:
        return bool(self._config["gradient_booster"]["name"] == "gblinear")

    def _hyperparameters(self) -> Named:
        for key, value in self._parameters.items():
            if key in _RATES and (rate := _find(self._config, "learning_rate")) is not None:
                # A scheduler may have changed it. XGBoost keeps fewer digits than it was given.
                as_given = isinstance(value, int | float) and math.isclose(value, float(rate), rel_tol=1e-6)
                yield key, np.array([value if as_given else float(rate)], float)
            else:
                yield key, _as_array(value)

    def _predictions(self) -> Named:
        yield (
            Keys.PREDICTIONS,
            np.concatenate([each.booster.predict(each.predicted) for each in self._subjects]),
        )

    def _labels(self) -> Named:
        labels = np.concatenate([each.predicted.get_label() for each in self._subjects])
        rows = sum(each.predicted.num_row() for each in self._subjects)
        if labels.size:  # Survival data has only bounds.
            yield Keys.LABELS, labels if labels.size == rows else labels.reshape(rows, -1)

    def _importances(self) -> Named:
        for kind in _IMPORTANCES[:1] if self._is_linear else _IMPORTANCES:
            for feature, share in self._shares(kind).items():
                yield f"{kind}/{feature}", np.array([share])

    def _shares(self, kind: str) -> dict[str, float]:
        scores: dict[str, float] = defaultdict(float)
        for subject in self._subjects:
            for feature, score in subject.booster.get_score(importance_type=kind).items():
                scores[feature] += sum(map(abs, score)) if isinstance(score, list) else abs(score)
        total = sum(scores.values()) or 1
        return {feature: score / total for feature, score in scores.items()}

    def importance(self) -> dict[str, Any] | None:
        """For its note. None for a model without gains, such as a linear one."""
        try:
            shares = self._shares("total_gain")
        except ValueError:
            return None
        largest = sorted(shares.items(), key=lambda pair: -pair[1])[:_LARGEST]
        return (
            {"shares": dict(largest), "features": len(self._features), "used": len(shares)}
            if shares
            else None
        )

    @cached_property
    def _shap(self) -> Any:
        """By row, by class if there are several, and by feature, with the bias last."""
        sizes = self._config["learner_model_param"]
        outputs = max(int(sizes["num_class"]), int(sizes.get("num_target", 1)), 1)
        rows = sum(each.explained.num_row() for each in self._subjects)
        if (size := 4 * rows * outputs * (len(self._features) + 1)) > MAX_SHAP_BYTES:
            raise ValueError(f"the SHAP values would take {size >> 20:,} MiB, over {MAX_SHAP_BYTES >> 20:,}")
        parts = [each.booster.predict(each.explained, pred_contribs=True) for each in self._subjects]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _average_shap(self) -> Named:
        means = self._shap.mean(axis=0, dtype=np.float64).astype(np.float32)
        for index, name in enumerate(self._contributors()):
            yield name, np.atleast_1d(means[..., index])

    def _full_shap(self) -> Named:
        """As with smdebug, each name holds the whole matrix."""
        shap = self._shap
        repeat = shap.nbytes * shap.shape[-1] <= MAX_REPEATED_BYTES
        if not repeat:
            warn_once(
                "full_shap",
                "the SHAP matrix is too large to be saved under every name in full_shap: "
                "the first feature's name holds it, and each other its own column",
            )
        for index, name in enumerate(self._contributors()):
            yield name, shap if repeat or not index else shap[..., index]

    def _trees(self) -> Named:
        if not self._is_linear:
            yield from trees.table(self._booster).items()


def _source(collection: str, names: Iterable[str], values: Callable[[], Named]) -> Source:
    """One whose names lie under its collection's."""
    return Source(
        collection,
        (f"{collection}/{name}" for name in names),
        lambda: ((f"{collection}/{name}", value) for name, value in values()),
    )


def _find(config: Any, key: str) -> Any:
    if not isinstance(config, dict):
        return None
    found = (config[key] if key in config else _find(each, key) for each in config.values())
    return next((each for each in found if each is not None), None)


def _as_array(value: Any) -> Any:
    """Finite numbers or text, or a flat list of them. Anything else is saved as it prints."""
    items = list(value) if isinstance(value, list | tuple | np.ndarray) and np.iterable(value) else [value]
    if items and all(isinstance(each, Real | np.bool_) and math.isfinite(each) for each in items):
        return np.array(items)
    return np.array([getattr(item, "__name__", None) or str(item) for item in items or [value]])
