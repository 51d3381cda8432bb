"""Replicas whose weights are not the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from otel_ml._text import counted
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.phrases import listed
from otel_ml.store import fingerprints
from otel_ml.store.fingerprints import Comparison

if TYPE_CHECKING:
    from otel_ml.store.run import Run


class ReplicaDrift(BuiltIn):
    """Ranks that never had the same weights may differ on purpose, unless they are declared replicas."""

    id = "replica_drift"
    needs = "the weights of two ranks or more"

    def compare(self, ranks: Mapping[str, ReplicaDrift], run: Run) -> None:
        from otel_ml.diagnosis.foreign import compare_weights  # It brings the reader, which no job needs.

        equal_at: dict[tuple[str, ...], int] = {}
        apart: dict[tuple[str, ...], Comparison] = {}
        for each in fingerprints.compare(run) if run._stored.streams.workers else compare_weights(run):
            self.has_data = True
            key = (*each.workers, str(each.parameters))
            if not each.differing:
                equal_at[key] = each.step
                apart.pop(key, None)  # They are averaged now and then, on purpose.
            elif each.declared or key in equal_at:
                apart.setdefault(key, each)
        if not apart:
            return
        key, first = min(apart.items(), key=lambda item: item[1].step)
        sound = [worker for worker in first.workers if worker not in first.odd]
        evidence = (
            f"At step {first.step:,}, {listed(first.odd)} had other weights than {listed(sound)}, in "
            f"{len(first.differing):,} of {counted(first.parameters, 'parameter')}: "
            f"{listed(first.differing)}."
        )
        evidence += f" They were the same at step {equal_at[key]:,}." if key in equal_at else ""
        evidence += " Of two ranks, either may be the one that strayed." if len(first.workers) == 2 else ""
        advice = (
            "Check that every rank averages all gradients before each update: call the DDP wrapper and not "
            "its module, and leave no_sync in time. Look for anything that one rank alone does to its "
            "weights or its learning rate."
        )
        subjects = [*first.odd, *first.differing]
        self.conclude(
            first.step, subjects, evidence, advice, {"parameters": len(first.differing)}, worker=first.odd[0]
        )
