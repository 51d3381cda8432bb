"""A comparison, for `--json`."""

from __future__ import annotations

from typing import Any

from otel_ml.cli.comparing.comparison import Comparison
from otel_ml.cli.comparing.timing import Change
from otel_ml.cli.comparing.values import Agreement


def document(comparison: Comparison, failed: bool) -> dict[str, Any]:
    first, second = (
        {"run_id": each.run.run_id, "path": each.run.path, "finished": each.finished}
        for each in comparison.runs
    )
    return {
        "a": first,
        "b": second,
        "failed": failed,
        "hyperparameters": comparison.hyperparameters,
        "modes": {
            each.step.mode: {
                "workers": each.workers,
                "step": _change(each.step),
                "phases": {phase.name: _change(phase) for phase in each.phases},
            }
            for each in comparison.steps
        },
        "components": [
            {"name": each.name, "pipeline": each.pipeline, "mode": each.mode, **_change(each)}
            for each in comparison.components
        ],
        "losses": _agreement(comparison.losses),
        "tensors": _agreement(comparison.tensors),
    }


def _change(change: Change) -> dict[str, Any]:
    return {"a": change.before, "b": change.after, "beyond_noise": change.added, "verdict": change.verdict}


def _agreement(agreement: Agreement) -> dict[str, Any]:
    sides = {"before": "a", "after": "b"}
    parting = agreement.parting and {
        sides.get(key, key): value for key, value in agreement.parting._asdict().items()
    }
    return {"steps_compared": agreement.compared, "first_difference": parting}
