"""Load a user's rules, and run each as the built-in ones are run."""

from __future__ import annotations

import copy
import importlib
import os
import re
import runpy
from typing import TYPE_CHECKING

from otel_ml.diagnosis.given import Tensors, read_only
from otel_ml.diagnosis.names import TRAIN
from otel_ml.diagnosis.rule import HOOKS, Rule
from otel_ml.settings import values
from otel_ml.settings.given import Given, SettingError

if TYPE_CHECKING:
    from otel_ml.diagnosis.finding import Finding
    from otel_ml.diagnosis.snapshot import Snapshot
    from otel_ml.store.notes import Note
    from otel_ml.store.table import StepBlock

_ALLOWED = "a subclass of otel_ml.Rule, or a Python file or module that defines one"


class Custom:
    """Stands for one instance of a user's rule, and gives it nothing that it could change."""

    has_data = True

    def __init__(self, rule: Rule, worker: str) -> None:
        self.id, self._rule, self._hooks = type(rule).id, rule, _hooks_of(type(rule))
        rule._reporting_worker = worker

    def findings(self) -> list[Finding]:
        return list(self._rule._reported.values())

    def on_steps(self, block: StepBlock) -> None:
        mode = self._rule._reporting_mode = block.mode.name.lower()
        if "on_steps" in self._hooks:
            self._rule.on_steps(read_only(block))
        if "on_scalar" in self._hooks:
            points = [
                (step, name, value)
                for name, (steps, numbers) in block.scalars.items()
                for step, value in zip(steps.tolist(), numbers.tolist(), strict=True)
            ]
            for step, name, value in sorted(points, key=lambda point: point[:2]):
                self._rule.on_scalar(name, value, step, mode)

    def on_tensors(self, tensors: Snapshot) -> None:
        self._rule._reporting_mode = tensors.mode
        self._rule.on_tensors(Tensors(tensors.mode, tensors.step, tensors.layout.rows, tensors.table))

    def on_note(self, note: Note) -> None:
        if "on_note" in self._hooks:
            self._rule._reporting_mode = note.mode or TRAIN
            self._rule.on_note(note._replace(data=copy.deepcopy(dict(note.data))))

    def review(self, final: bool) -> None:
        self._rule._reporting_mode = TRAIN
        self._rule.review(final)


def load(given: Given) -> list[type[Rule]]:
    """A class, or those that a file or a module defines."""
    found = _defined_in(given) if isinstance(given.value, str | os.PathLike) else [given.value]
    rules = [each for each in found if isinstance(each, type) and issubclass(each, Rule) and each is not Rule]
    if not rules:
        raise given.refuse(_ALLOWED)
    # A class that the others only inherit from is no rule by itself.
    rules = [rule for rule in rules if not (_is_a_base(rule, rules) and not _hooks_of(rule))]
    for rule in rules:
        if not (isinstance(rule.id, str) and re.fullmatch(r"[a-z_][a-z0-9_]*", rule.id)) or rule.id == "all":
            raise SettingError(f"{given.source}: a rule's id is a name in snake case, not {rule.id!r:.80}")
        if not _hooks_of(rule):
            raise SettingError(
                f"{given.source}: {rule.__name__} would never be called; give it one of the methods "
                f"{', '.join(HOOKS)}"
            )
    return rules


def _defined_in(given: Given) -> list[object]:
    place = values.path(given)
    try:
        if place.endswith(".py") or os.sep in place:
            module, names = "otel_ml_rules", runpy.run_path(place, run_name="otel_ml_rules")
        else:
            module, names = place, vars(importlib.import_module(place))
    except (Exception, SystemExit) as error:
        raise given.refuse(_ALLOWED, f"{type(error).__name__}: {error}") from error
    return [each for each in names.values() if isinstance(each, type) and each.__module__ == module]


def _is_a_base(rule: type[Rule], rules: list[type[Rule]]) -> bool:
    return any(other is not rule and issubclass(other, rule) for other in rules)


def _hooks_of(rule: type[Rule]) -> set[str]:
    return {hook for hook in HOOKS if getattr(rule, hook) is not getattr(Rule, hook)}
