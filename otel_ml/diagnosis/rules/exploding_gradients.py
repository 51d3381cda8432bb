"""Gradients that grow without bound, or are huge from the start."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from otel_ml._text import number, percent
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import GRAD_NORM, LOSS, TRAIN
from otel_ml.diagnosis.phrases import listed, rate_now, times
from otel_ml.diagnosis.sampling import median
from otel_ml.diagnosis.snapshot import Floats, Snapshot
from otel_ml.store.table import Ints, StepBlock

_REMEMBERED = 32
_FOR_A_LOSS = 1000  # No smooth loss is so much smaller than its slope.
_SHALLOW = 4  # Layers, which are too few to blow a gradient up,
_LARGE_GAIN = 4  # unless each multiplies it by this.
_BAD_BATCHES = 10  # So many steps may be high for the data's sake alone.
_FROM_THE_START = "Start from smaller weights, scale the inputs, add normalisation, or clip the gradients."


class _Loss(NamedTuple):
    step: int
    value: float


class ExplodingGradients(BuiltIn):
    """One bad batch is not this, so the norm has to stay high, or the loss has to.

    Training can diverge and overflow between two summarised steps. A loss that runs away shows it then.
    """

    id = "exploding_gradients"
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
        self._latest = self._layers_at = -1
        self._overflowed = self._bad_batch = False
        self._layers: dict[str, float] = {}  # Each one's share of the squared norm.
        self._calm_loss = self._before = math.nan
        self._confirmed = self._subsided = False
        self._slope = 1.0
        self._climb: _Loss | None = None  # The first of the high losses that go on to the latest.
        self._runaway: tuple[_Loss, _Loss] | None = None

    def on_steps(self, block: StepBlock) -> None:
        if block.mode is not ModeKeys.TRAIN:
            return
        if LOSS in block.scalars and self.has_data and self._runaway is None:
            self._follow_loss(*block.scalars[LOSS])
        if GRAD_NORM in block.scalars:
            self._follow_norm(block)

    def _follow_loss(self, steps: Ints, losses: Floats) -> None:
        """Bad data makes it leap once. When the weights feed on their own gradients, it climbs on."""
        scale, losses = max(abs(self.context.first_loss), 1), np.abs(losses)
        if losses.max() <= 10 * scale:
            self._climb = None
            return
        steps, losses = steps[np.isfinite(losses)], losses[np.isfinite(losses)]
        if self._climb is not None:
            steps, losses = np.r_[self._climb.step, steps], np.r_[self._climb.value, losses]
        if not len(steps):
            return
        rows, high = np.arange(len(steps)), losses > 10 * scale
        starts = np.maximum.accumulate(np.where(high, 0, rows + 1)).clip(0, rows[-1])
        self._climb = _Loss(int(steps[starts[-1]]), float(losses[starts[-1]])) if high[-1] else None
        # A gradient grows as the root of a squared error.
        away = high & (losses >= self.growth**2 * scale) & (losses >= self.growth * losses[starts])
        for row in np.flatnonzero(away)[:1]:
            first, last = (_Loss(int(steps[each]), float(losses[each])) for each in (starts[row], row))
            self._runaway = first, last
            self._say()

    def _follow_norm(self, block: StepBlock) -> None:
        steps, norms = block.scalars[GRAD_NORM]
        if not self._high and norms.max() < self.norm and self._calm:
            self._calm.extend(norms[-_REMEMBERED:].tolist())
            self._latest = int(steps[-1])
            return
        losses = dict(zip(*(each.tolist() for each in block.scalars.get(LOSS, ())), strict=True))
        for step, norm in zip(steps.tolist(), norms.tolist(), strict=True):
            self._see(step, norm, losses.get(step, math.nan))

    def on_tensors(self, tensors: Snapshot) -> None:
        rows = tensors.layout.gradients
        if tensors.mode != TRAIN or not len(rows) or tensors.broken[rows].any():
            return
        if tensors.step == self.context.first_step and not self._confirmed:
            self._slope = _slope_for_a_loss(tensors)
            self._calm.clear()  # The step's norm may have come first, and is judged anew.
            self._high, self._first, self._latest = [], math.nan, -1
        norms = tensors.column("l2")[rows]
        if np.isnan(norms).any():
            norms = np.fmax(np.abs(tensors.column("max")[rows]), tensors.gradient_sizes)
        total = math.hypot(*norms.tolist())
        if tensors.step > self._latest:
            self._see(tensors.step, total, (self.context.latest_losses or [math.nan])[-1])
        named = self._layers_at >= self._high[0][0] if self._high else self._runaway is not None
        if total > 0 and not named:
            order = np.argsort(-norms, kind="stable")[:8].tolist()
            shares = {tensors.layout.parameters[each]: float(norms[each] / total) ** 2 for each in order}
            self._layers = {name: share for name, share in shares.items() if share >= 0.01} or shares
            self._layers_at = tensors.step
            if self.finding:
                self._say()

    def review(self, final: bool) -> None:
        losses = self.context.latest_losses
        if self._high and losses and not self._confirmed:
            bound = 10 * max(abs(self.context.first_loss), abs(self._calm_loss))
            ruined = not any(abs(each) <= bound for each in losses)
            # No later look will come, and no bad batch accounts for this one.
            last_word = final and not (self._bad_batch and math.isfinite(losses[-1]))
            if (ruined and len(losses) > 1) or last_word:
                self._confirm()

    def _confirm(self) -> None:
        self._confirmed = True
        self._say()

    def _see(self, step: int, norm: float, loss: float) -> None:
        self._latest = step
        if not math.isfinite(norm):
            if self._high and not self._overflowed:
                self._overflowed = True
                self._confirm()
            return
        self.has_data = True
        if self._confirmed:
            self._subsided = norm < self.norm
            if norm > self._peak and not self._overflowed:
                self._peak, self._high[1:] = norm, [(step, norm)]
            self._say()
            return
        if norm < self.norm or not self._is_high(norm, abs(loss)):
            self._first = self._first if self._first > 0 else norm
            self._calm.append(norm)
            self._high, self._peak = [], 0.0
            return
        if not self._high:
            sample = self.context.losses
            self._calm_loss = median(sample.values[sample.steps < step][-_REMEMBERED:])
            self._bad_batch = not abs(loss) < 3 * max(abs(self._calm_loss), abs(self.context.first_loss))
        self._high.append((step, norm))
        self._peak = max(self._peak, norm)
        span = step - self._high[0][0]
        leapt = self._bad_batch and len(self._calm) > 2
        if span >= _BAD_BATCHES or (not leapt and (len(self._high) >= 3 or span >= 5)):
            self._confirm()

    def _is_high(self, norm: float, loss: float) -> bool:
        if self._calm:
            self._before = max(self._first, median(list(self._calm)))
            # A loss that falls from far above takes large gradients to do it.
            learning = loss < abs(self.context.first_loss) and norm < _FOR_A_LOSS * loss
            if norm >= self.growth * self._before and not learning:
                return True
        elif norm > 10 * _FOR_A_LOSS * max(loss, 1):
            return True
        # A loss that is a sum, or is in large units, has gradients to match.
        return norm >= self.limit and not norm < loss * self._slope

    def _say(self) -> None:
        advice = self.context.doubt_of_zeroing
        advice += f"Lower the learning rate{rate_now(self.context.learning_rate)}, or clip the gradients."
        starts, sentences = [], []
        numbers: dict[str, float] = {}
        if self._confirmed:
            (start, _), (last, _) = self._high[0], self._high[-1]
            starts.append(start)
            numbers |= {"norm": self._peak, "overflowed": self._overflowed, "subsided": self._subsided}
            if self._before > 0 and self._peak >= 10 * self._before:
                numbers |= {"before": self._before, "growth": self._peak / self._before}
                sentences.append(
                    f"The gradients' norm grew from {number(self._before)} to {number(self._peak)} "
                    f"by step {last:,}, {times(numbers['growth'])} as large."
                )
            else:
                sentences.append(
                    f"The gradients' norm was huge from step {start:,} on, and reached {number(self._peak)}."
                )
                if self._runaway is None:
                    advice = _FROM_THE_START
            sentences += ["Then it overflowed."] * self._overflowed
        if self._runaway is not None:
            first, latest = self._runaway
            starts.append(first.step)
            numbers["loss"] = latest.value
            sentences.append(
                f"The loss ran away, from {number(self.context.first_loss)} at first "
                f"to {number(first.value)} at step {first.step:,} "
                f"and {number(latest.value)} at step {latest.step:,}."
            )
        layers = list(self._layers) if self._runaway or self._layers_at >= min(starts) else []
        if layers:
            shares = listed([f"{name} ({percent(share)})" for name, share in self._layers.items()], 2)
            sentences.append(f"At step {self._layers_at:,}, most of the gradient was in {shares}.")
        self.conclude(min(starts), layers or GRAD_NORM, " ".join(sentences), advice, numbers)


def _slope_for_a_loss(tensors: Snapshot) -> float:
    """How many times the loss a gradient over `limit` has to be, before the loss's scale is no excuse."""
    rows = tensors.layout.weights[~tensors.layout.biases]
    count, least, most, _, _, l2, *_ = tensors.table[rows[rows >= 0]].T
    # What a square layer multiplies its input by. A norm layer's weights are all the same at first.
    gains = np.sort((l2 / count**0.25)[least != most])
    if not len(gains):
        return 1
    if len(gains) > 1 and gains[(len(gains) - 1) // 2] > _LARGE_GAIN:
        return 0
    return _FOR_A_LOSS if len(gains) <= _SHALLOW and gains[-1] <= _LARGE_GAIN else 1
