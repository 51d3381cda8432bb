"""Argument, then variable, then file, then default, key by key."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from otel_ml.collections import Collection, CollectionManager, ReductionConfig, SaveConfig, SaveConfigMode
from otel_ml.collections.save_config import inherit
from otel_ml.settings import config_file, rules, values
from otel_ml.settings.config_file import ConfigFile
from otel_ml.settings.given import Given, is_blank, nearest
from otel_ml.settings.hyperparameters import hyperparameters

# The settings that are taken whole from one place.
_PARSERS: dict[str, Callable[[Given], Any]] = {
    "out_dir": values.out_dir,
    "run_id": values.run_id,
    "include_regex": values.regexes,
    "include_workers": values.workers,
    "trace_interval": values.interval,
    "hyperparameters": hyperparameters,
    "disabled_adapters": values.adapters,
    "quiet": values.boolean,
    "upload_timeout": values.seconds,
    "max_series": values.interval,
    "max_folder_size": values.size,
    "stall_timeout": values.seconds,
    "profile_steps": values.step_range,
    "find_origin": values.boolean,
    "rules": rules.choices,
    "custom_rules": rules.listed,
    "stop_on": rules.listed,
}
_ARGUMENTS = (*_PARSERS, "collections", "save_interval", "config")
CONFIG_VARIABLES = ("OTEL_ML_CONFIG", "SMDEBUG_CONFIG_FILE_PATH")
_VARIABLES = {
    **{key: (f"OTEL_ML_{key.upper()}",) for key in _ARGUMENTS},
    "config": CONFIG_VARIABLES,
    "hyperparameters": (),
}
_PREFIX, _ENABLED = "OTEL_ML_", "OTEL_ML_ENABLED"


@dataclass(frozen=True)
class Settings:
    """`sources` has an entry for each field that the user set, saying where."""

    out_dir: str | None = None
    run_id: str | None = None
    collections: tuple[Collection, ...] = ()
    include_regex: tuple[str, ...] = ()
    include_workers: str = "one"
    save_config: SaveConfig | None = None
    reduction_config: ReductionConfig | None = None
    trace_interval: int | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    disabled_adapters: frozenset[str] = frozenset()
    quiet: bool = False
    upload_timeout: float = 30.0
    max_series: int = 20_000
    max_folder_size: int | None = None
    stall_timeout: float = 10.0
    profile_steps: range | None = None
    find_origin: bool = False
    rules: tuple[tuple[str, Given], ...] = ()  # These three are checked by `diagnosis.rulebook`.
    custom_rules: tuple[Given, ...] = ()
    stop_on: tuple[Given, ...] = ()
    sources: dict[str, str] = field(default_factory=dict, compare=False)


def enabled(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether OTEL_ML_ENABLED asks for an unchanged program to be recorded."""
    given = Given(_ENABLED, environ.get(_ENABLED))
    return not is_blank(given.value) and values.boolean(given)


def unknown_variables(environ: Mapping[str, str] = os.environ) -> Iterator[str]:
    """A sentence for each that looks like ours and is not. It is no error: a later release may know it."""
    known = [_ENABLED, *(name for names in _VARIABLES.values() for name in names if name.startswith(_PREFIX))]
    for name in sorted(name for name in environ if name.startswith(_PREFIX) and name not in known):
        close = nearest(name.removeprefix(_PREFIX), (each.removeprefix(_PREFIX) for each in known))
        hint = f"; did you mean {_PREFIX}{close}?" if close else ""
        yield f"{name} is not a setting, and is ignored{hint}"


def resolve(arguments: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> Settings:
    """The settings of a run. An argument that is None was not given. Raises SettingError."""
    direct = _direct(arguments, environ)
    file = config_file.read(direct["config"]) if "config" in direct else ConfigFile()

    found: dict[str, tuple[Any, str | None]] = {}
    for key, parse in _PARSERS.items():
        if given := direct.get(key) or file.run.get(key):
            found[key] = parse(given), given.source

    found["reduction_config"] = file.reduction_config()
    schedule, source = file.save_config()
    if given := direct.get("save_interval"):
        schedule, source = inherit(_save_config(given), schedule), given.source
    found["save_config"] = schedule, source

    described = {name: file.collection(name, schedule) for name in file.collections}
    if given := direct.get("collections"):
        found["collections"] = _collections(given, file, schedule), given.source
    elif described:
        found["collections"] = tuple(described.values()), values.path(direct["config"])

    sources = {key: source for key, (value, source) in found.items() if source and value is not None}
    return Settings(**{key: value for key, (value, _) in found.items()}, sources=sources)


def _direct(arguments: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, Given]:
    """Each setting's argument, or else its variable."""
    for key, value in arguments.items():
        if key not in _ARGUMENTS:
            raise Given(key, value).unknown(key, _ARGUMENTS)
    direct = {}
    for key in _ARGUMENTS:
        candidates = [Given(key, arguments.get(key)), *(Given(v, environ.get(v)) for v in _VARIABLES[key])]
        if given := next((candidate for candidate in candidates if not is_blank(candidate.value)), None):
            direct[key] = given
    return direct


def _save_config(given: Given) -> SaveConfig:
    if not isinstance(given.value, SaveConfig | SaveConfigMode | Mapping):
        return SaveConfig(save_interval=values.interval(given))
    try:
        return SaveConfig.parse(given.value)
    except (TypeError, ValueError) as error:
        raise given.refuse("a whole number or a SaveConfig", error) from None


def _collections(given: Given, file: ConfigFile, schedule: SaveConfig | None) -> tuple[Collection, ...]:
    """A bare name still means what the file says about it."""
    chosen: dict[str, Collection] = {}
    if isinstance(given.value, CollectionManager):
        given = given.part(given.value.collections)
    if isinstance(given.value, Mapping):
        if not all(isinstance(each, Collection) and each.name == key for key, each in given.value.items()):
            raise given.refuse("names or Collection objects, or a dict of Collections by their own names")
        given = given.part(list(given.value.values()))
    for item in values.items(given):
        if isinstance(item.value, Collection):
            chosen[item.value.name] = copy.deepcopy(item.value)
        elif isinstance(item.value, str):
            name = values.collection_name(item)
            chosen.setdefault(name, file.collection(name, schedule))
        else:
            raise item.refuse("names or Collection objects")
    return tuple(chosen.values())
