"""The sections on tensors: heat maps of the layers, and each tensor's distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from otel_ml._text import counted
from otel_ml.cli.contents import Contents
from otel_ml.cli.reporting import markup
from otel_ml.cli.reporting.histories import NOT_FINITE, History
from otel_ml.cli.reporting.markup import Html, Section
from otel_ml.cli.reporting.steps import along
from otel_ml.cli.thinning import middles, stretches
from otel_ml.collections import CollectionKeys, ModeKeys
from otel_ml.diagnosis.finding import Finding
from otel_ml.store.notes import UPDATES

_UNSEEN = -1.0
_MOST_CELLS, _MOST_COLUMNS = 60_000, 200
_USUAL_UPDATE_POWER = -3
_SIZES = {
    "rms": "Root mean square",
    "l2": "l2 norm",
    "abs_mean": "Mean magnitude",
    "l1": "l1 norm",
    "std": "std",
}
_GRADIENT_PREFIXES = ("gradient/", "gradients/")


def layers(contents: Contents, histories: Sequence[History]) -> Section | None:
    maps = [*filter(None, (_gradient_sizes(histories), _update_ratios(contents, histories)))]
    key = "A cell is the greatest of its steps: red if NaN or Inf, grey if zero. Click one to see its tensor."
    return Section("layers", "Layers", [maps, markup.note(key)]) if maps else None


def distributions(
    contents: Contents, histories: Sequence[History], findings: Sequence[Finding]
) -> Section | None:
    if not histories:
        return None
    rows = {history.name: row for row, history in enumerate(histories)}
    first = next((rows[finding.subject] for finding in findings if finding.subject in rows), 0)
    caption = "The median, in bands of the middle half, of 5% to 95%, and of the extremes"
    chart = markup.chart("explorer", "Over time", caption, tensors=[*map(_tensor, histories)], first=first)
    left_out = sum(map(len, contents.tensors.values())) - len(histories)
    why = f"Not shown, for lack of room or of numbers: {counted(left_out, 'tensor')}."
    return Section("tensors", "Tensors", [chart, markup.note(why) if left_out else None])


def _tensor(history: History) -> dict[str, object]:
    size = "only reductions were saved" if history.size is None else counted(history.size, "value")
    # In a table of trees, NaN only marks a leaf.
    can_be_bad = NOT_FINITE in history.columns and history.collection != CollectionKeys.TREES
    return {
        "name": history.name,
        "collection": history.collection,
        "about": f"{history.collection}, {size}",
        "along": along(history.mode),
        "bad": can_be_bad and bool(history.column(NOT_FINITE).any()),
        "columns": history.columns,
        "steps": history.steps,
        "figures": np.array(history.figures, np.float32),
        "counts": np.frombuffer(history.counts, np.uint8),
    }


def _gradient_sizes(histories: Sequence[History]) -> Html | None:
    gradients = [each for each in histories if each.collection == CollectionKeys.GRADIENTS]
    key = next((key for key in _SIZES if any(key in each.columns for each in gradients)), None)
    if key is None:
        return None
    gradients = [each for each in gradients if key in each.columns]
    mode = gradients[0].mode
    gradients = [each for each in gradients if each.mode is mode]
    steps = sorted({step for each in gradients for step in each.stands_for})
    cells = np.full((len(gradients), len(steps)), _UNSEEN, np.float32)
    for row, each in zip(cells, gradients, strict=True):
        bad = NOT_FINITE in each.columns and each.column(NOT_FINITE) > 0
        row[np.searchsorted(steps, each.stands_for)] = np.where(bad, math.nan, each.column(key))
    return _heat_map(
        "Gradient size", _SIZES[key], [each.name for each in gradients], steps, cells, mode, None
    )


def _update_ratios(contents: Contents, histories: Sequence[History]) -> Html | None:
    rows: dict[str, int] = {}
    seen: list[tuple[int, NDArray[np.int32], NDArray[np.float32]]] = []
    for note in contents.run.notes(UPDATES):
        ratios = note.data.get("ratios")
        if note.step is not None and isinstance(ratios, dict):
            numbers = {name: ratio for name, ratio in ratios.items() if isinstance(ratio, float)}
            indices = np.array([rows.setdefault(name, len(rows)) for name in numbers], np.int32)
            seen.append((note.step, indices, np.array([*numbers.values()], np.float32)))
    if not rows:
        return None
    steps = sorted({step for step, _, _ in seen})
    columns = {step: column for column, step in enumerate(steps)}
    cells = np.full((len(rows), len(steps)), _UNSEEN, np.float32)
    for step, indices, values in seen:
        cells[indices, columns[step]] = np.maximum(cells[indices, columns[step]], values)
    caption = "One update's norm over that of the weights. About 1e-3 is usual"
    in_the_model = {history.name: place for place, history in enumerate(histories)}
    names = sorted(rows, key=lambda name: in_the_model.get(name, math.inf))
    cells = cells[[rows[name] for name in names]]
    return _heat_map("Update ratio", caption, names, steps, cells, ModeKeys.TRAIN, _USUAL_UPDATE_POWER)


def _heat_map(
    title: str,
    caption: str,
    names: list[str],
    steps: list[int],
    cells: NDArray[np.float32],
    mode: ModeKeys,
    centre: int | None,
) -> Html:
    parts = stretches(len(steps), min(max(_MOST_CELLS // len(names), 2), _MOST_COLUMNS))
    return markup.chart(
        "heat",
        title,
        caption,
        names=[name.partition("/")[2] if name.startswith(_GRADIENT_PREFIXES) else name for name in names],
        tensors=names,
        steps=middles(np.array(steps), parts),
        cells=np.maximum.reduceat(cells, [part.start for part in parts], axis=1),
        along=along(mode),
        centre=centre,
    )
