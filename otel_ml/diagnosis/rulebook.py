"""Which rules run, with what thresholds, and which of them stop the job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

from otel_ml.diagnosis import custom
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.rule import Rule
from otel_ml.diagnosis.rules import BUILT_IN
from otel_ml.settings import Settings, values
from otel_ml.settings.given import Given, SettingError
from otel_ml.settings.rules import finite_number

Kind = type[BuiltIn] | type[Rule]

_ALL = "all"
_AFTERWARDS_ONLY = ("straggler", "replica_drift")


@dataclass(frozen=True)
class Rulebook:
    rules: tuple[Kind, ...] = BUILT_IN
    thresholds: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # Those that were set.
    stop_on: frozenset[str] = frozenset()
    choices: Mapping[str, float | bool] = field(default_factory=dict)  # As the setting `rules` spells them.

    def is_absent(self, rule: str) -> bool:
        """It is not turned off, but its code is not here."""
        wanted = self.choices.get(rule, self.choices.get(_ALL, True))
        return bool(wanted) and all(each.id != rule for each in self.rules)


def rulebook(settings: Settings, recorded: Mapping[str, object] | None = None) -> Rulebook:
    """The settings beat the choices that a run `recorded`, which may name rules that are not here."""
    known: dict[str, Kind] = {rule.id: rule for rule in BUILT_IN}
    for given in settings.custom_rules:
        for rule in custom.load(given):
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


def _choose(known: Mapping[str, Kind], key: str, given: Given) -> dict[str, float | bool]:
    name, dot, threshold = key.partition(".")
    if key != _ALL:
        _check_id(name, known, given)
    if not dot:
        return {name: values.boolean(given)}
    defaults = {each.lower(): each for each in thresholds_of(known[name])}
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


def _stopping(known: Mapping[str, Kind], running: Mapping[str, Kind], given: Given) -> list[str]:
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


def _check_id(name: str, known: Mapping[str, Kind], given: Given) -> None:
    if name not in known:
        close = get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the rules are {', '.join(known)}"
        raise SettingError(f"{given.source}: there is no rule {name[:80]!r}; {hint}")


def thresholds_of(rule: Kind) -> dict[str, float]:
    named = {name: getattr(rule, name) for name in dir(rule) if not name.startswith("_")}
    return {name: value for name, value in named.items() if type(value) in (int, float)}
