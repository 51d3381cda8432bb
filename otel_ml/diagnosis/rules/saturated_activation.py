"""Layers whose tanh or sigmoid sits in its flat tails."""

from __future__ import annotations

from otel_ml._text import percent
from otel_ml.diagnosis.phrases import between, listed
from otel_ml.diagnosis.rules._units import Module, UnitsRule, named
from otel_ml.diagnosis.sampling import Streak


class SaturatedActivation(UnitsRule):
    id = "saturated_activation"
    needs = "the activations of a tanh or a sigmoid"

    share = 0.7

    def is_faulty(self, module: Module) -> bool | None:
        return bool(module["saturated"] >= self.share) if "saturated" in module else None

    def describe(self, names: list[str], first: Module, streak: Streak) -> None:
        evidence = (
            f"{percent(first['saturated'])} of the values of {named(names[0], first)} lay in the flat tails "
            f"of its {first['activation']}, which pass no gradient, {between(streak.first, streak.last)}."
        )
        evidence += f" So did most of {listed(names[1:])}." if names[1:] else ""
        advice = (
            "Scale the inputs, start from smaller weights, or put a norm layer before it."
            if streak.first == self.context.first_step
            else "Lower the learning rate, add weight decay, or put a norm layer before it."
        )
        self.conclude(streak.first, names, evidence, advice, {"share": first["saturated"]})
