"""One feature that carries a boosted model."""

from __future__ import annotations

from otel_ml._text import percent
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.store.notes import IMPORTANCE, Note


class FeatureDominance(BuiltIn):
    """The first trees always lean on the best feature, so it is the latest model that counts."""

    id = "feature_dominance"
    needs = "a boosted model's feature importances"
    restarts = True

    share = 0.9
    features = 4
    steps = 50

    def __init__(self) -> None:
        self._latest: Note | None = None
        self._since: tuple[str, int] | None = None

    def on_note(self, note: Note) -> None:
        if note.kind == IMPORTANCE and note.data.get("shares") and note.step is not None:
            self.has_data, self._latest = True, note
            name, share = max(note.data["shares"].items(), key=lambda each: each[1])
            if share < self.share or note.data["features"] < self.features:
                self._since = None
            elif self._since is None or self._since[0] != name:
                self._since = name, note.step
            self.review(False)

    def review(self, final: bool) -> None:
        self.withdraw()
        if self._latest is None or self._since is None:
            return
        (name, first), last, data = self._since, self._latest.step or 0, self._latest.data
        if not final and last - first < self.steps:
            return
        share = data["shares"][name]
        evidence = (
            f"{name} has {percent(share)} of the model's total gain at round {last:,}. "
            f"The other {data['features'] - 1:,} features share the rest."
        )
        advice = (
            "Check that it does not leak the label, and that it is known at prediction time. "
            "Train once without it to see what the rest are worth."
        )
        self.conclude(first, name, evidence, advice, {"share": share})
