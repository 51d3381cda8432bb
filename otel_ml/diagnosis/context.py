"""What several rules need to know of one worker's training, worked out once."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.experience import Experience
from otel_ml.diagnosis.names import (
    BATCH_SIZE,
    CHECKPOINT,
    GRAD_NORM,
    LEARNING_RATE,
    LOSS,
    TOKENS,
    TRAIN,
    WAIT,
)
from otel_ml.diagnosis.provenance import is_adapted, were_trained
from otel_ml.diagnosis.sampling import Sample, median
from otel_ml.diagnosis.snapshot import Floats, Snapshot
from otel_ml.diagnosis.sweeps import SWEEP
from otel_ml.store.table import Ints, StepBlock, join

_SETTLING_STEPS = 3  # These start workers, compile and fill caches.
_SHORTEST_STRETCH, _STRETCHES_A_REVIEW = 8, 4
_GONE = 1e-3  # Of the highest learning rate.
_PILING_STEPS = 10  # By which gradients that are never zeroed
_PILED = 2.5  # are at least so many times the first.


class Stretch(NamedTuple):
    """Consecutive train steps. Times are in seconds, less what other programs took of the processor."""

    first: int
    last: int
    steps: int
    total: float  # Of a step, on average.
    own: float  # The median step, without checkpoints and without waiting for other ranks.
    quick: float  # The same for the step that a quarter of them beat.
    means: dict[str, float]  # By phase.
    medians: dict[str, float]
    work: float  # The median count of tokens, or else of samples. NaN if neither is known.

    def start_of_last(self, share: float) -> int:
        """The step at which that share of the stretch is left."""
        return self.last + 1 - round(min(max(share, 0), 1) * self.steps)


class Context:
    def __init__(self, worker: str, ranks: int, compared: bool) -> None:
        self.worker, self.ranks = worker, ranks
        self.compared = compared  # Other ranks' data will be laid beside this one's.
        self.own_share = 1.0  # Of the time, in which the program was not kept from a processor.
        self.experience = Experience()
        self.begin(resumed=False)
        self._untouched = True

    def begin(self, resumed: bool) -> None:
        """Another training starts."""
        self.resumed = resumed  # The model was trained before, in this run or an earlier one.
        self.pretrained = False  # Its first weights look it.
        self._untouched = False
        self.first_step: int | None = None
        self.step = -1  # The latest train step.
        self.seconds = 0.0
        self.adversarial = False  # Optimizers take turns, so the loss need not fall.
        self.losses = Sample(1024)  # The finite ones.
        self.latest_losses: deque[float] = deque(maxlen=5)  # All.
        self.learning_rate = math.nan
        self.batch_size = math.nan  # The first step's.
        self.warmed_up = -1  # The last step at which the learning rate rose to a new height.
        self.rate_gone: int | None = None  # Since this step it has been next to nothing.
        self.rate_jumps: deque[int] = deque(maxlen=64)  # Steps at which it went far above all before.
        self.warm_restarts: deque[int] = deque(maxlen=64)  # And those at which it leapt back up.
        self.stretches: list[Stretch] = []  # Those that are new at this review.
        self._first_rate = self._top_rate = math.nan
        self._early_norms: dict[int, float] = {}  # The gradients', by how many steps came before.
        self._timed: list[StepBlock] = []
        self._shares: list[float] = []

    @property
    def warming_up(self) -> bool:
        return self.warmed_up >= max(self.step - 1, 0)

    @property
    def swept_the_rate(self) -> bool:
        """It rose all the way, as in a search for the best rate, which goes on until the loss blows up."""
        return self.warming_up and self._top_rate >= SWEEP * self._first_rate > 0

    @property
    def doubt_of_zeroing(self) -> str:
        """To go before the advice on a loss of control: a sum of all gradients so far looks like a high rate.

        Such a sum grows from the start, and no faster than the count of steps.
        """
        norms = self._early_norms
        if not norms.get(0) or not norms.get(_PILING_STEPS, 0) >= _PILED * norms[0]:
            return ""
        if not all(norm <= 1.5 * (before + 1) * norms[0] for before, norm in norms.items()):
            return ""
        return "Check that the gradients are zeroed after each update, since they grew from the start. "

    @property
    def has_moving_target(self) -> bool:
        """A game's loss, or one on data that the model gathers itself, is no measure of progress."""
        return self.adversarial or self.experience.is_gathered

    @property
    def first_loss(self) -> float:
        return float(self.losses.values[0]) if self.losses.seen else math.nan

    @property
    def has_learnt(self) -> bool:
        """The loss is down to half, and has not been lost since."""
        sound = all(map(math.isfinite, self.latest_losses))
        return sound and median(self.losses.values[-9:]) < 0.5 * self.first_loss

    def add(self, block: StepBlock) -> None:
        if block.mode is not ModeKeys.TRAIN:
            self.experience.add_inference(block)
            return
        self.experience.add_training(block)
        if len(block.steps):
            self.first_step = int(block.steps[0]) if self.first_step is None else self.first_step
            self.resumed |= self._untouched and self.first_step > 0
            self.step = int(block.steps[-1])
            if spent := int(block.durations.sum()):
                self.seconds += spent / 1e9
                self._timed.append(block)
                self._shares.append(self.own_share)
        if LOSS in block.scalars:
            steps, values = block.scalars[LOSS]
            finite = np.isfinite(values)
            self.losses.add(steps[finite], values[finite])
            self.latest_losses.extend(values[-5:].tolist())
        if math.isnan(self.batch_size) and BATCH_SIZE in block.scalars:
            self.batch_size = float(block.scalars[BATCH_SIZE][1][0])
        if GRAD_NORM in block.scalars and self.first_step is not None:
            steps, norms = block.scalars[GRAD_NORM]
            early = steps <= self.first_step + _PILING_STEPS
            before = steps[early] - self.first_step
            self._early_norms.update(zip(before.tolist(), norms[early].tolist(), strict=True))
        if LEARNING_RATE in block.scalars:
            self._follow_rate(*block.scalars[LEARNING_RATE])

    def add_tensors(self, tensors: Snapshot) -> None:
        if tensors.mode == TRAIN and tensors.step == self.first_step:
            self.pretrained = were_trained(tensors) or is_adapted(tensors)

    def _follow_rate(self, steps: Ints, rates: Floats) -> None:
        leaps = rates > 2 * np.concatenate(([self.learning_rate], rates[:-1]))
        self.learning_rate = float(rates[-1])
        top = int(rates.argmax())
        if math.isnan(self._top_rate):
            self._first_rate = self._top_rate = float(rates[0])
        if leaps.any():
            unheard_of = rates > 2 * np.maximum.accumulate(np.r_[self._top_rate, rates[:-1]])
            self.rate_jumps.extend(steps[unheard_of].tolist())
            self.warm_restarts.extend(steps[leaps & ~unheard_of].tolist())
        if rates[top] > self._top_rate:
            self._top_rate, self.warmed_up = float(rates[top]), int(steps[top])
        if not rates[-1] < _GONE * self._top_rate:
            self.rate_gone = None
        elif len(left := np.flatnonzero(rates >= _GONE * self._top_rate)):
            self.rate_gone = int(steps[left[-1] + 1])
        elif self.rate_gone is None:
            self.rate_gone = int(steps[0])

    def close_stretches(self) -> None:
        self.stretches = []
        sizes = [len(block.steps) for block in self._timed]
        settled = (self.first_step or 0) + _SETTLING_STEPS
        if not sizes or min(sum(sizes), self.step + 1 - settled) < _SHORTEST_STRETCH:
            return
        block = self._timed[0] if len(sizes) == 1 else join(self._timed[0].mode, self._timed)
        columns = np.maximum([block.durations, *block.phases.values()], 0) * np.repeat(self._shares, sizes)
        self._timed, self._shares = [], []
        rows = np.flatnonzero((block.steps >= settled) & (block.flags == 0))
        parts = min(len(rows) // _SHORTEST_STRETCH, _STRETCHES_A_REVIEW)
        for part in np.array_split(rows, parts) if parts else ():
            self.stretches.append(_stretch(block, block.steps[part], columns[:, part] / 1e9))


def _stretch(block: StepBlock, steps: Ints, columns: Floats) -> Stretch:
    first, last, count = int(steps[0]), int(steps[-1]), len(steps)
    aside = [row for row, phase in enumerate(block.phases, 1) if phase in (WAIT, CHECKPOINT)]
    own = np.sort(columns[0] - columns[aside].sum(axis=0))
    total, *means = columns.mean(axis=1).tolist()
    medians = np.sort(columns[1:])[:, count // 2].tolist()
    work = math.nan
    if counted := block.scalars.get(TOKENS) or block.scalars.get(BATCH_SIZE):
        work = median(counted[1][(first <= counted[0]) & (counted[0] <= last)])
    usual, quick = float(own[count // 2]), float(own[count // 4])
    mean_of, median_of = (dict(zip(block.phases, each, strict=True)) for each in (means, medians))
    return Stretch(first, last, count, total, usual, quick, mean_of, median_of, work)
