"""Gradients that grow without bound, or are huge from the start."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from otel_ml._text import number, percent
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.context import GRAD_NORM, LOSS
from otel_ml.diagnosis.phrases import listed, rate_now, times
from otel_ml.diagnosis.rule import TRAIN, BuiltIn
from otel_ml.diagnosis.sampling import median
from otel_ml.diagnosis.snapshot import Snapshot
from otel_ml.store.table import StepBlock

_REMEMBERED = 32
_FOR_A_LOSS = 1000  # No smooth loss is so much smaller than its slope.


class ExplodingGradients(BuiltIn):
    """One bad batch is not this, so the norm has to stay high, or the loss has to."""

    needs = "gradients or their norm"
    restarts = True

    growth = 100.0
    norm = 100.0
    limit = 1e5

    def __init__(self) -> None:
        self._calm: deque[float] = deque(maxlen=_REMEMBERED)
        self._first = math.nan
        self._high: list[tuple[int, float]] = []  # In a row, up to the latest. Only the first few are kept.
        self._peak = 0.0
        self._latest = self._calm_at = self._layers_at = -1
        self._overflowed = self._bad_batch = False
        self._layers: dict[str, float] = {}  # Each one's share of the squared norm.
        self._calm_loss = self._before = math.nan

    def on_steps(self, block: StepBlock) -> None:
        if block.mode is not ModeKeys.TRAIN or GRAD_NORM not in block.scalars:
            return
        steps, norms = block.scalars[GRAD_NORM]
        if not self._high and norms.max() < self.norm and self._calm:
            self._calm.extend(norms[-_REMEMBERED:].tolist())
            self._latest = self._calm_at = int(steps[-1])
            return
        losses = dict(zip(*(each.tolist() for each in block.scalars.get(LOSS, ())), strict=True))
        for step, norm in zip(steps.tolist(), norms.tolist(), strict=True):
            self._see(step, norm, losses.get(step, math.nan))

    def on_tensors(self, tensors: Snapshot) -> None:
        rows = tensors.layout.gradients
        if tensors.mode != TRAIN or not len(rows) or tensors.broken[rows].any():
            return
        norms = tensors.column("l2")[rows]
        if np.isnan(norms).any():
            norms = np.fmax(np.abs(tensors.column("max")[rows]), tensors.gradient_sizes)
        total = math.hypot(*norms.tolist())
        if tensors.step > self._latest:
            self._see(tensors.step, total, (self.context.latest_losses or [math.nan])[-1])
        if total > 0 and not (self._high and self._layers_at >= self._high[0][0]):
            order = np.argsort(-norms, kind="stable")[:8].tolist()
            shares = {tensors.layout.parameters[each]: float(norms[each] / total) ** 2 for each in order}
            self._layers = {name: share for name, share in shares.items() if share >= 0.01} or shares
            self._layers_at = tensors.step
            if self.findings:
                self._say()

    def review(self, final: bool) -> None:
        losses = self.context.latest_losses
        if losses and not math.isfinite(losses[-1]):
            self._look_back()
        if self._high and losses and not self.findings:
            bound = 10 * max(abs(self.context.first_loss), abs(self._calm_loss))
            ruined = not any(abs(each) <= bound for each in losses)
            # No later look will come, and no bad batch accounts for this one.
            last_word = final and not (self._bad_batch and math.isfinite(losses[-1]))
            if (ruined and len(losses) > 1) or last_word:
                self._say()

    def _look_back(self) -> None:
        """A loss that ran away and overflowed shows that a lesser rise at the last look was its start."""
        sample = self.context.losses
        if self._high or len(self._calm) < 2 or not sample.seen:
            return
        *earlier, last = self._calm
        before = max(self._first, median(earlier))
        ran_away = abs(sample.values[-1]) >= self.growth**2 * abs(self.context.first_loss)
        if ran_away and last >= math.sqrt(self.growth) * before:
            self._high, self._peak, self._before, self._overflowed = (
                [(self._calm_at, last)],
                last,
                before,
                True,
            )
            self._say()

    def _see(self, step: int, norm: float, loss: float) -> None:
        self._latest = step
        if not math.isfinite(norm):
            if self._high and not self._overflowed:
                self._overflowed = True
                self._say()
            return
        self.has_data = True
        if self.findings:
            if norm > self._peak and not self._overflowed:
                self._peak, self._high[1:] = norm, [(step, norm)]
                self._say()
            return
        if norm < self.norm or not self._is_high(norm, abs(loss)):
            self._first = self._first if self._first > 0 else norm
            self._calm.append(norm)
            self._calm_at = step
            self._high, self._peak = [], 0.0
            return
        if not self._high:
            sample = self.context.losses
            self._calm_loss = median(sample.values[sample.steps < step][-_REMEMBERED:])
            self._bad_batch = not abs(loss) < 3 * max(abs(self._calm_loss), abs(self.context.first_loss))
        self._high.append((step, norm))
        self._peak = max(self._peak, norm)
        if len(self._high) >= 3 or step - self._high[0][0] >= 5:
            self._say()

    def _is_high(self, norm: float, loss: float) -> bool:
        if self._calm:
            self._before = max(self._first, median(list(self._calm)))
            # A loss that falls from far above takes large gradients to do it.
            learning = loss < abs(self.context.first_loss) and norm < _FOR_A_LOSS * loss
            if norm >= self.growth * self._before and not learning:
                return True
        elif norm > 10 * _FOR_A_LOSS * max(loss, 1):
            return True
        return norm >= self.limit and not norm < loss  # Or the loss is on that scale too.

    def _say(self) -> None:
        (start, _), (last, _) = self._high[0], self._high[-1]
        numbers = {"norm": self._peak, "overflowed": self._overflowed}
        if self._before > 0 and self._peak >= 10 * self._before:
            numbers |= {"before": self._before, "growth": self._peak / self._before}
            evidence = (
                f"The gradients' norm grew from {number(self._before)} to {number(self._peak)} "
                f"by step {last:,}, {times(numbers['growth'])} as large."
            )
            advice = f"Lower the learning rate{rate_now(self.context.learning_rate)}, or clip the gradients."
        else:
            evidence = (
                f"The gradients' norm was huge from step {start:,} on, and reached {number(self._peak)}."
            )
            advice = "Start from smaller weights, scale the inputs, add normalisation, or clip the gradients."
        evidence += " Then it overflowed." if self._overflowed else ""
        if layers := list(self._layers) if self._layers_at >= start else []:
            evidence += f" Most is in {listed([f'{n} ({percent(s)})' for n, s in self._layers.items()], 2)}."
        self.conclude(start, layers or GRAD_NORM, evidence, advice, numbers)
