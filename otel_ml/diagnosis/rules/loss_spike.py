"""A loss that leaps far out of its usual range."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from otel_ml._text import counted, number
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import BATCH_SIZE, LOSS
from otel_ml.diagnosis.phrases import times
from otel_ml.diagnosis.sampling import median
from otel_ml.diagnosis.snapshot import Floats
from otel_ml.store.table import Ints, Series, StepBlock

_WINDOW, _LEAST = 100, 15  # Losses that say what is usual.
_FOLLOWED = 50  # Losses after a leap that are waited for, to see whether it comes down.
_AVERAGED = 32  # Samples in a batch, of which no one can make its loss leap.
_WILD = 50  # Times the first loss, which is a leap in a batch of any size.
_LEARNING = 250  # And so many, while it comes down as it would on a new task.
_COMMON = 0.01  # Leaps on more than this share of steps are the data's nature.


@dataclass
class _Leap:
    step: int
    usual: float
    bound: float  # Below this it has come down.
    losses: list[float]  # While it was high.
    ended: int | None = None

    @property
    def peak(self) -> float:
        return max(self.losses)


class LossSpike(BuiltIn):
    """A leap counts by the loss's own noise, and by how much of the progress so far it undoes."""

    id = "loss_spike"
    needs = f"the loss at {_LEAST + 1} steps"
    restarts = True

    factor = 3.0
    deviations = 10.0
    share = 0.5

    def __init__(self) -> None:
        self._recent: Floats = np.empty(0)
        self._start = self._size = math.nan
        self._open: _Leap | None = None
        self._first: _Leap | None = None
        self._leaps = self._tasks = self._seen = 0

    def on_steps(self, block: StepBlock) -> None:
        if block.mode is not ModeKeys.TRAIN or LOSS not in block.scalars or self.context.has_moving_target:
            return
        steps, values = block.scalars[LOSS]
        if not math.isfinite(values.sum()):
            steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
        if BATCH_SIZE in block.scalars:
            steps, values = self._without_remnants(steps, values, *block.scalars[BATCH_SIZE])
        self._take(steps, values)

    def _without_remnants(self, steps: Ints, values: Floats, sized: Ints, sizes: Floats) -> Series:
        """An epoch's last batch may hold a sample or two, and one wrong answer is then most of its loss."""
        short, self._size = 2 * sizes < np.r_[self._size, sizes[:-1]], float(sizes[-1])
        if not short.any():
            return steps, values
        kept = ~np.isin(steps, sized[short]) | (values > _WILD * abs(self.context.first_loss))
        return steps[kept], values[kept]

    def _take(self, steps: Ints, values: Floats) -> None:
        known, losses = len(self._recent), np.concatenate((self._recent, values))
        self._recent, self._seen = losses[-_WINDOW:], self._seen + len(values)
        if len(losses) <= _LEAST:
            return
        if not self.has_data:
            self.has_data, self._start = True, median(losses[:3])
        # Most losses are too small to be looked at one by one.
        least = max(self.factor * losses.min(), self.share * self._start)
        row = max(known, _LEAST)
        while row < len(losses):
            if self._open is not None:
                self._follow(self._open, int(steps[row - known]), float(losses[row]))
                row += 1
                continue
            for candidate in (row + np.flatnonzero(losses[row:] > least)).tolist():
                before = losses[max(candidate - _WINDOW, 0) : candidate]
                if self._leaps_from(before, float(losses[candidate]), int(steps[candidate - known])):
                    row = candidate + 1
                    break
            else:
                return

    def _leaps_from(self, before: Floats, loss: float, step: int) -> bool:
        latest = before[-_LEAST:]
        if loss < 1.5 * latest.max():
            return False
        usual = median(latest)
        ordered = np.sort(np.abs(np.diff(before)))
        # The upper end of the usual moves, since a batch's loss has a long tail.
        noise = float(ordered[len(ordered) * 4 // 5]) / 1.8
        undone = loss - usual >= self.share * max(self._start, usual)
        if not (
            undone and before.min() >= 0 and loss >= max(self.factor * usual, usual + self.deviations * noise)
        ):
            return False
        if noise > usual / 2 and not self._stands_out(loss, float(before.max())):
            return False
        if self.context.experience.may_be_episodes and noise > usual / 5 and loss < _WILD * before.max():
            return False  # A long episode's sum.
        self._open = _Leap(step, usual, usual + min(loss - usual, max(self._start, 2 * usual)) / 4, [loss])
        return True

    def _stands_out(self, loss: float, highest: float) -> bool:
        """Among losses that come of a few hard samples. In a tiny batch, one wrong answer is a leap."""
        if self.context.batch_size >= _AVERAGED and loss >= 10 * highest:
            return True
        return loss >= max(3 * highest, (5 if self.context.batch_size < _AVERAGED else 2) * self._start)

    def _follow(self, leap: _Leap, step: int, loss: float) -> None:
        if loss < leap.bound:
            leap.ended = step
        else:
            leap.losses.append(loss)
        is_plain = len(leap.losses) == _FOLLOWED and not self._begins_like_a_task(leap)
        if leap.ended is not None or is_plain or len(leap.losses) >= _LEARNING:
            self._close(leap)

    def _begins_like_a_task(self, leap: _Leap) -> bool:
        """New data is at its worst at once. An update that does harm takes some steps to show in full."""
        first, *rest = leap.losses
        blamed = any(leap.step - _LEAST <= step <= leap.step for step in self.context.rate_jumps)
        at_once = len(rest) >= 2 and first >= leap.peak / 2 and rest[0] >= 0.4 * first
        return at_once and leap.peak < 10 * self._start and not blamed

    def _is_a_new_task(self, leap: _Leap) -> bool:
        """The model learns its way down, where after a few bad batches the loss drops all at once."""
        losses = leap.losses
        if len(losses) > 3 and leap.peak < 1.3 * self._start and losses[0] > 0.7 * self._start:
            return True  # Back to the very beginning, and no further, as with a new model.
        if not self._begins_like_a_task(leap):
            return False
        latest = median(losses[-max(len(losses) // 10, 1) :])
        return latest < 0.6 * losses[0] and (leap.ended is not None or latest < 0.7 * self._start)

    def _follows_a_warm_restart(self, leap: _Leap) -> bool:
        """Such a schedule is meant to shake the model out of where it had settled."""
        passed = leap.ended is not None and leap.peak < 3 * self._start
        return passed and any(0 <= leap.step - step <= _FOLLOWED for step in self.context.warm_restarts)

    def _close(self, leap: _Leap) -> None:
        self._open = None
        if self._is_a_new_task(leap):
            self._tasks += 1
            return
        if self._follows_a_warm_restart(leap):
            return
        self._leaps += 1
        if self._first is None or leap.peak > 10 * self._first.peak:
            self._first = leap
        self._say(self._first)

    def review(self, final: bool) -> None:
        if final and self._open is not None:
            self._close(self._open)
        if self._first is not None:
            self._say(self._first)

    def _say(self, leap: _Leap) -> None:
        # Where tasks keep changing, some are learnt too quickly to be recognised.
        common = self._leaps > max(5, _COMMON * self._seen) or self._tasks >= 2
        if (common and leap.peak < 10 * self._start) or self.context.has_moving_target:
            self.withdraw()
            return
        factor = leap.peak / leap.usual if leap.usual else math.inf
        evidence = (
            f"The loss leapt from about {number(leap.usual)} to {number(leap.peak)} at step {leap.step:,}"
        )
        evidence += f", {times(factor)} as high." if math.isfinite(factor) else "."
        if leap.ended is None:
            evidence += f" It was still high after {counted(len(leap.losses), 'step')}."
        else:
            evidence += f" It was down again at step {leap.ended:,}."
        evidence += f" It leapt {self._leaps:,} times in all." if self._leaps > 1 else ""
        advice = (
            "Look at that step's batch for wrong labels or outliers. Clipping the gradients limits the harm."
            if len(leap.losses) <= 2
            else self.context.doubt_of_zeroing
            + "See what changed at that step, such as the learning rate or the data. Go back to a "
            "checkpoint from before it, with a lower learning rate or clipped gradients."
        )
        numbers = {
            "usual": leap.usual,
            "peak": leap.peak,
            "count": self._leaps,
            "recovered": bool(leap.ended),
        }
        self.conclude(leap.step, LOSS, evidence, advice, numbers)
