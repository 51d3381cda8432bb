"""Which rules run, with what thresholds, and which of them stop the job."""

from __future__ import annotations

import importlib
import os
import re
import runpy
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

from otel_ml.diagnosis.rule import BuiltIn, Rule
from otel_ml.diagnosis.rules import BUILT_IN
from otel_ml.settings import Settings, values
from otel_ml.settings.given import Given, SettingError
from otel_ml.settings.rules import finite_number

_ALL = "all"
_AFTERWARDS_ONLY = ("straggler", "replica_drift")


@dataclass(frozen=True)
class Rulebook:
    rules: tuple[type[Rule], ...] = BUILT_IN
    thresholds: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # Those that were set.
    stop_on: frozenset[str] = frozenset()
    choices: Mapping[str, float | bool] = field(default_factory=dict)  # As the setting `rules` spells them.


def rulebook(settings: Settings, recorded: Mapping[str, object] | None = None) -> Rulebook:
    """The settings beat the choices that a run `recorded`, which may name rules that are not here."""
    known = {rule.id: rule for rule in BUILT_IN}
    for given in settings.custom_rules:
        for rule in _load(given):
            if known.setdefault(rule.id, rule) is not rule:
                raise SettingError(f"{given.source} has a second rule with the id {rule.id!r}; rename it")

    chosen: dict[str, float | bool] = {}
    for key, value in (recorded or {}).items():
        try:
            chosen.update(_choose(known, key, Given(key, value)))
        except SettingError:
            continue
    for key, given in settings.rules:
        chosen.update(_choose(known, key, given))

    thresholds: dict[str, dict[str, float]] = {}
    for key, number in chosen.items():
        name, _, threshold = key.partition(".")
        if threshold:
            thresholds.setdefault(name, {})[threshold] = number
    running = {key: rule for key, rule in known.items() if chosen.get(key, chosen.get(_ALL, True))}
    stopping = frozenset(key for given in settings.stop_on for key in _stopping(known, running, given))
    return Rulebook(tuple(running.values()), thresholds, stopping, chosen)


def _choose(known: Mapping[str, type[Rule]], key: str, given: Given) -> dict[str, float | bool]:
    name, dot, threshold = key.partition(".")
    if key != _ALL:
        _check_id(name, known, given)
    if not dot:
        return {name: values.boolean(given)}
    defaults = {each.lower(): each for each in known[name].thresholds()}
    if not defaults:
        raise SettingError(f"{given.source} is not a setting; {name} has no thresholds")
    if threshold not in defaults:
        raise given.unknown(threshold, defaults)
    number = finite_number(given)
    if issubclass(known[name], BuiltIn):
        if threshold.endswith("share") and not 0 <= number <= 1:
            raise given.refuse("a share from 0 to 1")
        if number < 0:
            raise given.refuse("a number, 0 or more")
    whole = type(getattr(known[name], defaults[threshold])) is int and number.is_integer()
    return {f"{name}.{defaults[threshold]}": int(number) if whole else number}


def _stopping(known: Mapping[str, type[Rule]], running: Mapping[str, type[Rule]], given: Given) -> list[str]:
    name = values.name(given).lower()
    if name == _ALL:
        return list(running)
    _check_id(name, known, given)
    if name in _AFTERWARDS_ONLY:
        raise given.refuse(
            "a rule that runs in the job", "it compares ranks, so only `otel-ml check` runs it"
        )
    if name not in running:
        raise given.refuse("a rule that is on", "the setting `rules` turns it off")
    return [name]


def _check_id(name: str, known: Mapping[str, type[Rule]], given: Given) -> None:
    if name not in known:
        close = get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the rules are {', '.join(known)}"
        raise SettingError(f"{given.source}: there is no rule {name[:80]!r}; {hint}")


def _load(given: Given) -> list[type[Rule]]:
    allowed = "a subclass of otel_ml.Rule, or a Python file or module that defines one"
    if isinstance(given.value, str | os.PathLike):
        place = values.path(given)
        try:
            if place.endswith(".py") or os.sep in place:
                module, names = "otel_ml_rules", runpy.run_path(place, run_name="otel_ml_rules")
            else:
                module, names = place, vars(importlib.import_module(place))
        except (Exception, SystemExit) as error:
            raise given.refuse(allowed, f"{type(error).__name__}: {error}") from error
        found = [each for each in names.values() if _is_rule(each) and each.__module__ == module]
    else:
        found = [given.value] if _is_rule(given.value) else []
    if not found:
        raise given.refuse(allowed)
    for rule in found:
        if not (isinstance(rule.id, str) and re.fullmatch(r"[a-z_][a-z0-9_]*", rule.id)) or rule.id == _ALL:
            raise SettingError(f"{given.source}: a rule's id is a name in snake case, not {rule.id!r:.80}")
    return found


def _is_rule(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Rule) and value is not Rule
