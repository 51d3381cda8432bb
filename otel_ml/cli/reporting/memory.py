"""The memory that the workers held."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from otel_ml.cli.contents import Contents
from otel_ml.cli.reporting import steps
from otel_ml.cli.reporting.markup import Section, tag
from otel_ml.cli.reporting.steps import Curve
from otel_ml.diagnosis.finding import Finding
from otel_ml.store import incidents
from otel_ml.store.notes import MEMORY

_MOST_WORKERS, _POINTS = 4, 400


def section(contents: Contents, findings: Sequence[Finding]) -> Section | None:
    """Over the first mode's steps, as a leak grows by the step; for a run without steps, over time."""
    leaks = [finding for finding in findings if finding.rule == "memory_growth"]
    leaking = {finding.worker for finding in leaks}
    workers = sorted(contents.workers, key=lambda worker: worker not in leaking)[:_MOST_WORKERS]
    curves = [curve for worker in workers for curve in _curves(contents, worker)]
    if not curves:
        return None
    mode = next(iter(contents.modes), None)
    chart = steps.lines("In use" if len(curves) > 1 else "Resident", curves, mode, leaks, unit=" MB")
    return Section("memory", "Memory", tag("div.grid.small", chart))


def _curves(contents: Contents, worker: str) -> Iterator[Curve]:
    held: dict[str, dict[int, float]] = {}
    began = None
    for note in contents.run.notes(MEMORY, worker):
        began = began or note.time
        if not contents.modes:
            at = round((note.time - began) / 1e9)
        elif note.mode == contents.modes[0].name.lower() and note.step is not None:
            at = note.step
        else:
            continue
        for name, size in _bytes_held(note.data):
            held.setdefault(name, {})[at] = size / 1e6
    for name, points in held.items():
        if len(points) > 2:
            label = f"{worker} {name}" if len(contents.workers) > 1 else name
            yield steps.curve(label, np.array([*points]), np.array([*points.values()]), _POINTS)


def _bytes_held(data: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    yield "resident", incidents.number(data, "resident")
    devices = data.get("accelerators")
    for device, held in devices.items() if isinstance(devices, dict) else ():
        if isinstance(held, dict):
            yield device, incidents.number(held, "allocated")
