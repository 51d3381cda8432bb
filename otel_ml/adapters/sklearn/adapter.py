"""Times each stage of a `Pipeline`, `ColumnTransformer` or `FeatureUnion`."""

from __future__ import annotations

from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.sklearn import calls, workers


class ScikitLearnAdapter(BaseAdapter):
    patches_late = True

    def instrument(self) -> None:
        if calls.is_instrumented():  # The run has begun inside a worker's task.
            return
        if not calls.instrument(self.patches):
            self.missing("_BaseComposition", "its pipelines are not timed")
        if not workers.instrument(self.patches):
            effect = "what runs under n_jobs is not timed, and model selection counts as prediction"
            self.missing("Parallel", effect)
