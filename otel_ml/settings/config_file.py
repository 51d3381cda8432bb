"""What a config file says: ours, or smdebug's hook configuration.

Both have a run-wide level and one level per collection, with the same keys for schedules and reductions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from otel_ml.collections import (
    Collection,
    CollectionKeys,
    ModeKeys,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
)
from otel_ml.collections.save_config import inherit
from otel_ml.settings import values
from otel_ml.settings.given import Given, SettingError, is_blank

# Lower-case key -> value. A mode's keys have it as a prefix: `eval.save_interval`.
Level = dict[str, Given]

_MODES = {mode.name.lower(): mode for mode in ModeKeys}
_SCHEDULE: dict[str, Callable[[Given], Any]] = {
    "save_interval": values.interval,
    "save_steps": values.steps,
    "start_step": values.whole_number,
    "end_step": values.whole_number,
}
_SCHEDULE_KEYS = (*_SCHEDULE, *(f"{mode}.{key}" for mode in _MODES for key in _SCHEDULE))
_FLAGS = ("save_raw_tensor", "save_shape")
_REDUCTION_KEYS = ("reductions", *_FLAGS)
_SHARED_KEYS = ("include_regex", *_SCHEDULE_KEYS, *_REDUCTION_KEYS)
_COLLECTION_KEYS = (*_SHARED_KEYS, "tensor_names", "save_histogram")

_OUR_KEYS = (
    *("rules", "custom_rules", "stop_on"),
    *("include_workers", "max_folder_size", "stall_timeout"),
    *("out_dir", "run_id", "collections", "save_all", "trace_interval", "hyperparameters", "find_origin"),
    *("disabled_adapters", "quiet", "upload_timeout", "max_series", "profile_steps", *_SHARED_KEYS),
)
# These include keys that mean nothing here, so that smdebug's files work unchanged.
_SMDEBUG_KEYS = ("LocalPath", "HookParameters", "CollectionConfigurations", "S3OutputPath", "S3Path")
_HOOK_KEYS = (
    *(*_SHARED_KEYS, "save_all", "include_workers", "export_tensorboard", "tensorboard_dir"),
    *("dry_run", "include_collections"),
)


@dataclass
class ConfigFile:
    run: Level = field(default_factory=dict)
    collections: dict[str, Level] = field(default_factory=dict)

    def source(self, keys: Iterable[str]) -> str | None:
        return next((self.run[key].source for key in keys if key in self.run), None)

    def save_config(self) -> tuple[SaveConfig | None, str | None]:
        """The run-wide schedule, and where it came from."""
        return _save_config(self.run), self.source(_SCHEDULE_KEYS)

    def reduction_config(self) -> tuple[ReductionConfig | None, str | None]:
        return _reduction_config(self.run), self.source(_REDUCTION_KEYS)

    def collection(self, name: str, run_wide: SaveConfig | None) -> Collection:
        """The collection with whatever the file says about it. `run_wide` fills a partial schedule."""
        level = self.collections.get(name, {})
        collection = Collection(name, include_regex=".*" if name == CollectionKeys.ALL else None)
        if "include_regex" in level:
            collection.include_regex = values.regexes(level["include_regex"])
        if "tensor_names" in level:
            collection.tensor_names = values.names(level["tensor_names"])
        if "save_histogram" in level:
            collection.save_histogram = values.boolean(level["save_histogram"])
        if schedule := _save_config(level):
            collection.save_config = inherit(schedule, run_wide)
        if level.keys() & _REDUCTION_KEYS:
            # A flag alone adjusts the run's reductions; a list of its own starts afresh, as in smdebug.
            collection.reduction_config = _reduction_config(
                level if "reductions" in level else self.run | level
            )
        return collection


def read(given: Given) -> ConfigFile:
    from otel_ml.settings import document

    path, content = document.load(given)
    top = Given("", content, path)
    keys = {_normal(key) for key in content}
    is_ours = keys & {*_OUR_KEYS, *_MODES} and not keys & {key.lower() for key in _SMDEBUG_KEYS}
    config = _ours(top) if is_ours else _smdebugs(top)
    if "save_all" in config.run and values.boolean(config.run["save_all"]):
        config.collections.setdefault(CollectionKeys.ALL, {})
    return config


def _ours(top: Given) -> ConfigFile:
    config = ConfigFile(_level(top, _OUR_KEYS))
    listed = config.run.pop("collections", None)
    if listed and isinstance(listed.value, Mapping):
        for name, table in _entries(listed):
            _describe(config, table.part(name), table)
    elif listed:
        for item in values.items(listed):
            _describe(config, item, None)
    return config


def _smdebugs(top: Given) -> ConfigFile:
    # A file with no key of either format comes here too, so the advice for a misspelt key draws on both.
    blocks = _level(top, _SMDEBUG_KEYS, advice=_OUR_KEYS)
    config = ConfigFile(_level(blocks["hookparameters"], _HOOK_KEYS) if "hookparameters" in blocks else {})
    if "localpath" in blocks:
        config.run["out_dir"] = blocks["localpath"]
    if "include_collections" in config.run:
        for item in values.items(config.run["include_collections"]):
            _describe(config, item, None)
    if listed := blocks.get("collectionconfigurations"):
        for position, item in enumerate(values.items(listed)):
            entry = item._replace(key=f"{listed.key}[{position}]")
            fields = _level(entry, ("CollectionName", "CollectionParameters"))
            if "collectionname" not in fields:
                raise SettingError(f"{entry.source} has no CollectionName")
            _describe(config, fields["collectionname"], fields.get("collectionparameters"))
    return config


def _describe(config: ConfigFile, name: Given, table: Given | None) -> None:
    """smdebug's files may list a collection twice, and mean the sum."""
    level = config.collections.setdefault(values.collection_name(name), {})
    if table and not is_blank(table.value):
        level.update(_level(table, _COLLECTION_KEYS))


def _normal(key: str) -> str:
    return "".join(key.split()).lower().replace("-", "_")


def _entries(table: Given) -> list[tuple[str, Given]]:
    if not isinstance(table.value, Mapping):
        raise table.refuse("a table of keys and values")
    prefix = f"{table.key}." if table.key else ""
    return [(key, Given(prefix + key.strip(), value, table.file)) for key, value in table.value.items()]


def _level(table: Given, known: tuple[str, ...], advice: tuple[str, ...] = ()) -> Level:
    entries = []
    for key, given in _entries(table):
        if _normal(key) in _MODES and not is_blank(given.value):
            entries += [(f"{key}.{inner}", value) for inner, value in _entries(given)]
        else:
            entries.append((key, given))

    level: Level = {}
    allowed = {key.lower() for key in known}
    for spelled, given in entries:
        key = _normal(spelled)
        if key not in allowed:
            raise given.unknown(key, known + advice)
        if is_blank(given.value):
            continue
        if key in level and level[key].value != given.value:
            raise SettingError(f"{given.source} is also set as {level[key].key}; keep one")
        level[key] = given
    return level


def _schedule(level: Level, prefix: str) -> SaveConfigMode | None:
    fields = {key: parse(level[prefix + key]) for key, parse in _SCHEDULE.items() if prefix + key in level}
    return SaveConfigMode(**fields) if fields else None


def _save_config(level: Level) -> SaveConfig | None:
    by_mode = {mode: _schedule(level, f"{name}.") for name, mode in _MODES.items()}
    common = _schedule(level, "")
    if common is None and not any(by_mode.values()):
        return None
    return inherit(SaveConfig(by_mode), SaveConfig.from_save_config_mode(common) if common else None)


def _reduction_config(level: Level) -> ReductionConfig | None:
    fields: dict[str, Any] = {key: values.boolean(level[key]) for key in _FLAGS if key in level}
    if "reductions" in level:
        fields["reductions"] = values.names(level["reductions"])
    if not fields.get("reductions") and not fields.get("save_shape") and "save_raw_tensor" not in fields:
        return None
    try:
        return ReductionConfig.from_dict(fields)
    except ValueError as error:
        raise SettingError(level["reductions"].source + str(error).removeprefix("reductions")) from None
