"""Layers whose units no longer fire."""

from __future__ import annotations

from otel_ml._text import percent
from otel_ml.diagnosis.phrases import between, listed, rate_now
from otel_ml.diagnosis.rules._units import Module, UnitsRule, named
from otel_ml.diagnosis.sampling import Streak

_ENOUGH = 24  # Units that live.


class DeadUnits(UnitsRule):
    id = "dead_units"
    needs = "the activations of a ReLU or its like"

    share = 0.8

    def is_harmless(self, module: Module, streak: Streak) -> bool:
        """The first updates of a wide layer often switch off the units that the task has no use for."""
        age = streak.first - (self.context.first_step or 0)
        enough = (1 - module["dead"]) * module["units"] >= _ENOUGH and module["dead"] < 0.95
        return bool(enough and age > 0 and self.context.has_learnt)

    def is_faulty(self, module: Module) -> bool | None:
        if "dead" not in module:
            return None
        # On a few samples, a sound unit is often silent by chance.
        chance = 0.8 ** module["rows"]
        return bool(module["dead"] >= self.share + (1 - self.share) * chance and module["units"] > 1)

    def describe(self, names: list[str], first: Module, streak: Streak) -> None:
        evidence = (
            f"{percent(first['dead'])} of the {first['units']:,} units of {named(names[0], first)} gave zero "
            f"for a whole batch, at each look {between(streak.first, streak.last)}."
        )
        evidence += f" So did most of {listed(names[1:])}." if names[1:] else ""
        advice = (
            "Check how its biases and weights start, and the scale of its inputs."
            if streak.first == self.context.first_step
            else f"Lower the learning rate{rate_now(self.context.learning_rate)}, or warm it up."
        )
        advice += " A leaky ReLU or a norm layer keeps units alive."
        self.conclude(streak.first, names, evidence, advice, {"share": first["dead"]})
