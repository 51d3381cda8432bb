"""The first NaN or infinity, and where it came from."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from otel_ml._text import counted, number
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import GRAD_NORM, LOSS, TRAIN
from otel_ml.diagnosis.sampling import median
from otel_ml.diagnosis.snapshot import Snapshot, is_gradient
from otel_ml.store.notes import ORIGIN, Note
from otel_ml.store.table import SKIPPED, StepBlock

# Of two sightings at one step, the lower says more. A bad weight makes a bad loss, and that bad gradients.
_ORIGIN, _TENSOR, _LOSS, _GRADIENT, _SCALAR = range(5)
_MAY_HOLD_NAN = ("trees/", "hyperparameters/", "labels")  # There it means "none".

_LOWER_RATE = "Lower the learning rate, warm it up, or clip the gradients."
_FIND_ORIGIN = "To have the layer named, run again with OTEL_ML_FIND_ORIGIN=true."
_ADVICE = {
    "input": "Look at that batch: a damaged sample, missing values, or scaling by a deviation of zero.",
    "module": "Look there for a log, root or division of zero or less, a row that is wholly masked, "
    "or an overflow in half precision.",
    "weights": "Look at what last changed them: the optimizer's epsilon, a checkpoint, or your own code.",
    "gradient": "Look for an operation whose slope is infinite, such as a root, norm or power at zero, "
    "or a `where` that hides a NaN. Add an epsilon there.",
    "loss": "Check the targets, and look in the loss for a log of zero or a mean of nothing. "
    "Prefer a loss that takes logits.",
}


class NonFinite(BuiltIn):
    id = "non_finite"
    needs = "a loss or tensors"

    def __init__(self) -> None:
        self._first: tuple[bool, int, int] | None = None
        self._clean: dict[str, int] = {}  # By mode, the last step whose tensors were finite.

    def on_steps(self, block: StepBlock) -> None:
        for name, (steps, values) in block.scalars.items():
            if name != GRAD_NORM and LOSS not in name.lower():
                continue  # A metric may well be undefined at times.
            self.has_data = True
            if math.isfinite(values.sum()):
                continue
            # Under a loss scaler, an overflow is routine; and a best loss so far starts at infinity.
            skipped = np.isin(steps, block.steps[block.flags & SKIPPED > 0])
            bad = np.isnan(values) & ~(skipped & (name == GRAD_NORM))
            bad |= np.isinf(values) & ~skipped & (name in (LOSS, GRAD_NORM))
            for row in np.flatnonzero(bad)[:1]:
                self._in_scalar(block.mode.name.lower(), int(steps[row]), name, float(values[row]))

    def on_tensors(self, tensors: Snapshot) -> None:
        self.has_data = True
        parameters = tensors.layout.parameters
        names = [tensors.layout.names[row] for row in np.flatnonzero(tensors.broken)]
        names = [
            name
            for name in names
            if not name.startswith(_MAY_HOLD_NAN)
            # Elsewhere an infinity may be a mask.
            and (tensors[name].nan_count or is_gradient(name) or "weight" in name or name in parameters)
        ]
        if not names:
            self._clean[tensors.mode] = tensors.step
            return
        name = min(names, key=is_gradient)
        if not self._is_first(tensors.mode, tensors.step, _GRADIENT if is_gradient(name) else _TENSOR):
            return
        found = tensors[name]
        evidence = f"{name} held {_amounts(found.nan_count, found.inf_count)} at step {tensors.step:,}"
        evidence += f", and {counted(len(names) - 1, 'more tensor')} held some." if names[1:] else "."
        if (clean := self._clean.get(tensors.mode)) is not None:
            evidence += f" All tensors were finite at step {clean:,}, the last that was summarised."
        advice = _ADVICE["gradient"] if is_gradient(name) else "Look at what computes it."
        numbers = {"nan": found.nan_count, "inf": found.inf_count}
        subjects = [name, *(each for each in names if each != name)]
        self._say(tensors.mode, tensors.step, subjects, evidence, advice, numbers)

    def on_note(self, note: Note) -> None:
        if note.kind != ORIGIN or note.step is None:
            return
        data, mode, step = note.data, note.mode or TRAIN, max(note.step - note.data.get("ago", 0), 0)
        self.has_data = True
        if data.get("where") not in _ADVICE:
            if self._is_first(mode, step, _SCALAR):
                evidence = f"A NaN or Inf first appeared at step {step:,}."
                self._say(mode, step, [LOSS], evidence, _FIND_ORIGIN, {})
        elif self._is_first(mode, step, _ORIGIN):
            numbers = {key: data[key] for key in ("nan", "inf") if key in data}
            subject = str(data.get("subject", LOSS))
            advice = _ADVICE[data["where"]]
            if data["where"] == "gradient" and data.get("ago") and data.get("others") == 0:
                advice += " It was seen in the weights, so look also for code that writes to their `.data`."
            self._say(mode, step, [subject], _story(data, subject, step), advice, numbers)

    def _in_scalar(self, mode: str, step: int, name: str, value: float) -> None:
        if self._is_first(mode, step, _LOSS if name == LOSS else _SCALAR):
            what = {LOSS: "The loss", GRAD_NORM: "The gradients' norm"}.get(name, name)
            advice = f"Check that step's batch, then try a lower learning rate or clipping. {_FIND_ORIGIN}"
            self._say(mode, step, [name], f"{what} became {number(value)} at step {step:,}.", advice, {})

    def _is_first(self, mode: str, step: int, telling: int) -> bool:
        """Training comes before the evaluation that it spoils."""
        sighting = mode != TRAIN, step, telling
        if self._first is not None and sighting >= self._first:
            return False
        self._first = sighting
        return True

    def _say(
        self, mode: str, step: int, subjects: list[str], evidence: str, advice: str, numbers: dict[str, float]
    ) -> None:
        sample = self.context.losses
        before = sample.values[sample.steps < step]
        if mode == TRAIN and subjects[0] != "input" and len(before) > 1:
            usual = min(abs(median(before)), abs(before[0]))
            if abs(before[-1]) > 100 * max(usual, abs(before[0])) > 0:
                evidence += f" By then the loss had grown from {number(usual)} to {number(before[-1])}."
                advice = f"The training diverged. {_LOWER_RATE}"
        if self.context.ranks > 1 and is_gradient(subjects[0]):
            advice += " It may also have come from another rank, with the averaged gradients."
        self.conclude(step, subjects, evidence, advice, numbers, mode=mode)


def _story(data: Mapping[str, Any], subject: str, step: int) -> str:
    amounts = _amounts(data.get("nan", 0), data.get("inf", 0))
    amounts += f" among {counted(data['size'], 'value')}" if "size" in data else ""
    operation = f" ({data['operation']})" if "operation" in data else ""
    batch = "; the batch was finite" if data.get("batch_finite") else ""
    others = f" It reached {counted(data['others'], 'more parameter')}." if data.get("others") else ""
    match data["where"]:
        case "input":
            return f"The batch of step {step:,} held {amounts} before the model saw it."
        case "weights":
            return f"{data.get('tensor', subject)} held {amounts} at step {step:,}{batch}.{others}"
        case "gradient":
            return f"The loss was finite at step {step:,}, but {subject}{operation} held {amounts}.{others}"
        case "loss":
            place = "the loss" if subject == LOSS else subject
            return f"The loss stopped being finite at step {step:,}, in {place} itself{operation}{batch}."
    return f"Step {step:,} produced {amounts}, first in {subject}{operation}{batch}."


def _amounts(nans: float, infinities: float) -> str:
    kinds = {"NaN": nans, "Inf": infinities}
    return " and ".join(f"{number(count)} {kind}" for kind, count in kinds.items() if count) or "NaN or Inf"
