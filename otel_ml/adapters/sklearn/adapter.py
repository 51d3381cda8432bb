"""Times each stage of a `Pipeline`, `ColumnTransformer` or `FeatureUnion`."""

from __future__ import annotations

from otel_ml.adapters.base import Adapter
from otel_ml.adapters.sklearn import calls

_EFFECTS = {
    "_BaseComposition": "its pipelines are not timed",
    "Parallel": "what runs under n_jobs is not timed, and model selection counts as prediction",
}


class ScikitLearnAdapter(Adapter):
    patches_late = True

    def instrument(self) -> None:
        for what in calls.instrument(self.patches):
            self.missing(what, _EFFECTS[what])
