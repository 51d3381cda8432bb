"""A run's overview as strict JSON."""

from __future__ import annotations

import json
import math
from typing import Any

from otel_ml.cli.contents import Contents
from otel_ml.cli.showing import components, figures, incidents


def render(contents: Contents) -> str:
    scalars: dict[str, dict[str, Any]] = {}
    for mode in contents.modes:
        for name, (_, values) in contents.scalars(mode):
            scalars.setdefault(name, {})[mode.name.lower()] = figures.of_scalar(values)
    overview = {
        "run_id": contents.run.run_id,
        "finished": contents.finished,
        "workers": contents.workers,
        "collections": contents.collections,
        "modes": {mode.name.lower(): _mode(figures.of_mode(contents, mode)) for mode in contents.modes},
        "components": components.as_json(contents),
        "scalars": {name: _scalar(by_mode) for name, by_mode in scalars.items()},
    }
    overview |= {key: found for key, found in incidents.as_json(contents).items() if found}
    return json.dumps(strict(overview), indent=2, allow_nan=False)


def _mode(timing: figures.Timing) -> dict[str, Any]:
    duration = {key: timing.duration.get(key) for key in figures.DURATION_KEYS}
    return {"steps": timing.steps, "duration": duration, "phases": timing.phases}


def _scalar(by_mode: dict[str, dict[str, float]]) -> dict[str, Any]:
    """The first mode's figures, and those of each mode where there are several."""
    first = next(iter(by_mode.values()))
    return {**first, "modes": by_mode} if len(by_mode) > 1 else first


def strict(value: Any) -> Any:
    """With each number that is not finite as a string."""
    if isinstance(value, list):
        return [strict(item) for item in value]
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
