"""Run the rules on a stored run."""

from __future__ import annotations

from collections.abc import Callable

from otel_ml.diagnosis.finding import Diagnosis
from otel_ml.store.run import Run


def check(run: Run, *, progress: Callable[[float], None] | None = None) -> Diagnosis:
    """`progress` is told the share that is done, from 0 to 1."""
    return Diagnosis(lacking={"all": "the rules are not connected yet"})
