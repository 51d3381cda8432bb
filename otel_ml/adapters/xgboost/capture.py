"""A due round's tensors go to their collections."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xgboost

from otel_ml._faults import warn_once
from otel_ml.adapters.xgboost import metrics
from otel_ml.adapters.xgboost.inspection import BIAS, Inspection, Source
from otel_ml.collections import DEFAULT_XGBOOST_COLLECTIONS
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.recording.catalog import Catalog, Look
from otel_ml.recording.recorder import Found, Recorder
from otel_ml.telemetry.step import Step

_FAMILIES = (Keys.HYPERPARAMETERS, Keys.FEATURE_IMPORTANCE, Keys.AVERAGE_SHAP, Keys.FULL_SHAP, Keys.TREES)
_SHAP = (Keys.AVERAGE_SHAP, Keys.FULL_SHAP)

# By these a reader finds the members that only `all` or the user's regex saved.
_REGEXES = {
    Keys.METRICS: [r"^\w+-[\w@.-]+$"],
    Keys.PREDICTIONS: ["^predictions$"],
    Keys.LABELS: ["^labels$"],
    **{name: [f"^{name}/"] for name in _FAMILIES if name not in _SHAP},
    **{name: [f"^{name}/(?!{BIAS}$)"] for name in _SHAP},
}
_WHERE_RAISED = re.compile(r"^\[[\d:]+\] \S+ ")


def add_collections(catalog: Catalog) -> None:
    catalog.include(DEFAULT_XGBOOST_COLLECTIONS, [Keys.METRICS], _REGEXES)
    for name in _FAMILIES:
        catalog.keep_apart(f"{name}/")


def capture(
    recorder: Recorder, step: Step, scores: Mapping[str, float], inspection: Inspection | None
) -> None:
    look = [(step.mode, step.due)]
    recorder.read(step, _scores(recorder, scores, look), settled=False)
    if inspection is None:
        return
    for source in inspection.sources():
        if recorder.catalog.wants_any(source.names, source.collection, look):
            started = time.thread_time_ns()
            # The bias term is no feature, so only `all` or a regex takes it.
            named = [
                (name, value, Keys.ALL if inspection.is_bias_term(name) else source.collection)
                for name, value in _values(source)
            ]
            found = recorder.wanted(named, look)
            recorder.pipeline.budget.summaries.charge(time.thread_time_ns() - started)
            recorder.read(step, filter(_can_be_kept, found), settled=False)


def _scores(recorder: Recorder, scores: Mapping[str, float], look: Look) -> Iterable[Found]:
    for name, score in scores.items():
        homes = (Keys.METRICS, Keys.LOSSES) if metrics.is_loss(name) else (Keys.METRICS,)
        found = recorder.wanted([(name, None, home) for home in homes], look)
        if uses := tuple(dict.fromkeys(use for *_, uses in found for use in uses)):
            yield name, np.array([score]), uses


def _values(source: Source) -> list[tuple[str, Any]]:
    try:
        return list(source.values())
    except (ValueError, MemoryError) as error:  # XGBoost's own errors are ValueErrors.
        reason = _WHERE_RAISED.sub("", str(error).partition("\n")[0])
        warn_once(
            ("xgboost", source.collection),
            f"{source.collection} is not recorded for this model (xgboost {xgboost.__version__}): {reason}",
        )
        return []


def _can_be_kept(found: Found) -> bool:
    """Text has no summary and no reductions."""
    _, array, uses = found
    return array.dtype.kind != "U" or any(use.raw for use in uses)
