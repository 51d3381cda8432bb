"""A loss that is no lower than at the start. One that fell and levelled off has converged."""

from __future__ import annotations

import math

import numpy as np

from otel_ml._text import number
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import LOSS
from otel_ml.diagnosis.phrases import rate_now
from otel_ml.diagnosis.sampling import median
from otel_ml.diagnosis.snapshot import Floats
from otel_ml.store.table import StepBlock

_LEAST_POINTS = 10
_MORE_PATIENCE = 5  # While the run goes on: many a model finds its feet late.
_SIGMAS = 3
_UNEVEN = 0.2  # Of the loss, from one step to the next.
# A model that guesses is about equally wrong on every sample: losses deviate by 1.4 of their mean at most.
# Where a few hard samples make the loss, it was good before this run began.
_MOSTLY_RIGHT = 1.9


class LossNotDecreasing(BuiltIn):
    id = "loss_not_decreasing"
    needs = "100 steps of the loss, from the start of a training"
    restarts = True

    steps = 100
    share = 0.05
    floor = 0.05

    def __init__(self) -> None:
        self._predictions = 0

    def on_steps(self, block: StepBlock) -> None:
        if block.mode is ModeKeys.PREDICT and self.context.step >= 0:
            self._predictions += len(block.steps)

    def review(self, final: bool) -> None:
        context = self.context
        steps, losses = context.losses.steps, context.losses.values
        span = int(steps[-1] - steps[0]) + 1 if len(steps) >= _LEAST_POINTS else 0
        if span < self.steps or context.resumed:
            return
        self.has_data = True
        self.withdraw()
        moving_target = context.has_moving_target or losses.min() < 0 or self._predictions >= span
        young = not final and span < _MORE_PATIENCE * self.steps
        if moving_target or young or context.warmed_up > steps[0] + span * (0.9 if final else 0.5):
            return
        late = losses[-max(len(losses) // 4, 3) :]
        level, noise = median(late), _noise(losses)
        early = losses[: max(len(losses) // 10, 3)]
        if (
            level <= self.floor
            or self._fell(context.losses.head, early, level, noise)
            or _is_falling(losses, noise)
        ):
            return
        start = median(early)
        if context.experience.may_be_episodes and _noise(late) > _UNEVEN * level:
            return  # A sum over an episode grows as the episodes get longer.
        if level < 1.5 * start and context.pretrained:
            return  # It may have converged before this run began.
        doubt = noise * math.sqrt(1 / len(early) + 1 / len(late))
        fall = self.share * (1 if span < 2 * self.steps else 2)  # A short run has the benefit of the doubt.
        if level < 1.5 * start and (doubt > 2 * self.share * start or level < (1 - fall) * start):
            return  # So noisy that a fall cannot be ruled out.
        if level < 1.5 * start and noise * math.sqrt(context.batch_size) > _MOSTLY_RIGHT * level:
            return
        evidence = (
            f"The loss has {'risen' if level >= 1.5 * start else 'not fallen'} in {span:,} steps: "
            f"it was about {number(start)} at first, "
            f"and is about {number(level)} at step {steps[-1]:,}."
        )
        advice = (
            f"Make the learning rate{rate_now(context.learning_rate)} ten times higher or lower. "
            "Check that the labels belong to their inputs, and that the model can learn one batch by heart."
            if level < 1.5 * start
            else f"Lower the learning rate{rate_now(context.learning_rate)}. "
            "Check the loss's sign, and that the gradients are zeroed after each update."
        )
        if context.rate_gone is not None and context.rate_gone < steps[0] + span / 2:
            advice = (
                f"The learning rate has been next to nothing since step {context.rate_gone:,}. "
                "Check that its schedule is as long as the run, and is not stepped for each batch "
                "if it counts epochs."
            )
        self.conclude(int(steps[0]), LOSS, evidence, advice, {"first": start, "last": level, "steps": span})

    def _fell(self, head: Floats, early: Floats, level: float, noise: float) -> bool:
        """A model may learn all there is in its first few steps."""
        return any(
            part.mean() - level > max(self.share * part.mean(), sigmas * noise / math.sqrt(len(part)))
            for part, sigmas in ((head[:1], 5), (head[:4], 4), (head[:12], _SIGMAS), (early, _SIGMAS))
        )


def _noise(losses: Floats) -> float:
    """The deviation from one step to the next, which no trend adds to."""
    return median(np.abs(np.diff(losses))) / 0.954


def _is_falling(losses: Floats, noise: float) -> bool:
    """Slowly, but surely: plainly over the last two thirds, or a little over each."""
    first, middle, last = (float(part.mean()) for part in np.array_split(losses, 3))
    doubt = noise * math.sqrt(6 / len(losses))
    plainly = middle - last > max(_SIGMAS * doubt, 0.004 * middle)
    return plainly or min(first - middle, middle - last) > max(1.5 * doubt, 0.0015 * middle)
