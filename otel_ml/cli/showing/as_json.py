"""A run's overview, for `--json`."""

from __future__ import annotations

from typing import Any

from otel_ml.cli import figures
from otel_ml.cli.contents import Contents
from otel_ml.cli.showing import components, incidents


def document(contents: Contents) -> dict[str, Any]:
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
    return overview | {key: found for key, found in incidents.as_json(contents).items() if found}


def _mode(timing: figures.Timing) -> dict[str, Any]:
    duration = {key: timing.duration.get(key) for key in figures.DURATION_KEYS}
    return {"steps": timing.steps, "duration": duration, "phases": timing.phases}


def _scalar(by_mode: dict[str, dict[str, float]]) -> dict[str, Any]:
    """The first mode's figures, and those of each mode where there are several."""
    first = next(iter(by_mode.values()))
    return {**first, "modes": by_mode} if len(by_mode) > 1 else first
