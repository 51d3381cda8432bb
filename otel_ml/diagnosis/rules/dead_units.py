"""Layers whose units no longer fire."""

from __future__ import annotations

import math

from otel_ml._text import percent
from otel_ml.diagnosis.phrases import between, listed, rate_now
from otel_ml.diagnosis.rules._units import Module, UnitsRule, named
from otel_ml.diagnosis.sampling import Streak, median

_ENOUGH = 24  # Units that live.
_SIGMAS = 3.5


class DeadUnits(UnitsRule):
    id = "dead_units"
    needs = "the activations of a ReLU or its like"

    share = 0.7

    def is_harmless(self, module: Module, streak: Streak) -> bool:
        context, dead, units = self.context, module["dead"], module["units"]
        in_training = streak.first > (context.first_step or 0)
        if dead >= self.share + (1 - self.share) / 3:
            # The first updates of a wide layer often switch off the units that the task has no use for.
            return bool((1 - dead) * units >= _ENOUGH and dead < 0.95 and in_training and context.has_learnt)
        # Little over `share`. Sound training gets there too, and so does a narrow layer whose input hardly
        # varies, since each of its units is then silent at the toss of a coin.
        by_chance = self.share > 0.5 and dead < 0.5 + _SIGMAS * 0.5 / math.sqrt(units)
        return by_chance or context.pretrained or context.resumed or (in_training and not self._is_stuck())

    def _is_stuck(self) -> bool:
        context = self.context
        level = median(context.losses.values[-9:])
        return not context.has_moving_target and level > 0.9 * context.first_loss > 0

    def is_faulty(self, module: Module) -> bool | None:
        if "dead" not in module:
            return None
        # On a few samples, a sound unit is often silent by chance.
        chance = 0.8 ** module["rows"]
        return bool(module["dead"] >= self.share + (1 - self.share) * chance and module["units"] > 1)

    def describe(self, names: list[str], first: Module, streak: Streak) -> None:
        evidence = (
            f"{percent(first['dead'])} of the {first['units']:,} units of {named(names[0], first)} gave zero "
            f"for a whole batch, at each summarised step {between(streak.first, streak.last)}."
        )
        evidence += f" So did most of {listed(names[1:])}." if names[1:] else ""
        advice = (
            "Check how its biases and weights start, and the scale of its inputs."
            if streak.first == self.context.first_step
            else self.context.doubt_of_zeroing
            + f"Lower the learning rate{rate_now(self.context.learning_rate)}, or warm it up."
        )
        advice += " A leaky ReLU or a norm layer keeps units alive."
        self.conclude(streak.first, names, evidence, advice, {"share": first["dead"]})
