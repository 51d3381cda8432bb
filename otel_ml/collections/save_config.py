"""When to save."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from otel_ml.collections import _json
from otel_ml.collections.mode_keys import ModeKeys, as_mode

_FIELDS = ("save_interval", "save_steps", "start_step", "end_step")
_DEFAULT_INTERVAL = 500
# Where summaries are closer together than this, one note of units and of updates may stand for so many steps.
EVIDENCE_INTERVAL = 10


def _whole_number(name: str, value: Any, least: int) -> int:
    complaint = f"{name} must be a whole number, {least} or more, not {value!r}"
    if isinstance(value, bool):
        raise TypeError(complaint)
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except TypeError:
        raise TypeError(complaint) from None
    except ValueError:
        raise ValueError(complaint) from None
    if number < least:
        raise ValueError(complaint)
    return number


def _checked(name: str, value: Any) -> Any:
    if name != "save_steps":
        return _whole_number(name, value, least=1 if name == "save_interval" else 0)
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
        raise TypeError(f"save_steps must be a list of steps, not {value!r}")
    return [_whole_number("each of save_steps", step, least=0) for step in value]


class SaveConfigMode:
    """One mode's schedule: every step in `save_steps`, and the multiples of `save_interval` (500 unless
    given) from `start_step` up to, but not including, `end_step`.
    """

    save_interval: int = _DEFAULT_INTERVAL
    save_steps: list[int]
    start_step: int = 0
    end_step: int | None = None

    def __init__(
        self,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: Iterable[int] | None = None,
    ) -> None:
        self._given: frozenset[str] = frozenset()
        vars(self)["save_steps"] = []
        for name, value in zip(_FIELDS, (save_interval, save_steps, start_step, end_step), strict=True):
            if value is not None:
                setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIELDS:
            if not (name == "end_step" and value is None):
                value = _checked(name, value)
            self._given |= {name}
        super().__setattr__(name, value)

    def _given_fields(self) -> dict[str, Any]:
        """Those that were set, as opposed to left at their defaults."""
        names = self._given | {"save_steps"} if self.save_steps else self._given
        return {name: value for name, value in self.to_json_dict().items() if name in names}

    def _copy(self, parent: SaveConfigMode | None = None) -> SaveConfigMode:
        """It takes from `parent` whatever was not given here."""
        return SaveConfigMode(**{**(parent._given_fields() if parent else {}), **self._given_fields()})

    def should_save_step(self, step_num: int) -> bool:
        if step_num in self.save_steps:
            return True
        in_range = step_num >= self.start_step and (self.end_step is None or step_num < self.end_step)
        return in_range and step_num % self.save_interval == 0

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "save_interval": self.save_interval,
            "save_steps": list(self.save_steps),
            "start_step": self.start_step,
            "end_step": self.end_step,
        }

    @classmethod
    def from_dict(
        cls, params: Mapping[str, Any] | None, default_values: Mapping[str, Any] | None = None
    ) -> SaveConfigMode | None:
        if params is None:
            return None
        fields = {**(default_values or {}), **_json.as_object(params, "a mode's save config")}
        return cls(**{name: fields.get(name) for name in _FIELDS})

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SaveConfigMode):
            return NotImplemented
        return self.to_json_dict() == other.to_json_dict()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._given_fields().items())
        return f"SaveConfigMode({fields})"


class SaveConfig:
    """A schedule for each mode.

    `SaveConfig(save_interval=10)` sets all modes alike. `SaveConfig({modes.EVAL: SaveConfigMode(1)})` sets
    one, and leaves the others to be inherited from the run.
    """

    def __init__(
        self,
        mode_save_configs: Mapping[Any, SaveConfigMode | None] | None = None,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: Iterable[int] | None = None,
    ) -> None:
        common = SaveConfigMode(save_interval, start_step, end_step, save_steps)
        fill = mode_save_configs is None or bool(common._given_fields())
        self.mode_save_configs = {mode: common._copy() if fill else None for mode in ModeKeys}
        if mode_save_configs is not None:
            for mode, schedule in _json.as_object(mode_save_configs, "mode_save_configs").items():
                self.set_save_config(mode, schedule)

    def for_mode(self, mode: ModeKeys | str) -> SaveConfigMode | None:
        """The mode's schedule, or None where it is left to be inherited."""
        return self.mode_save_configs.get(as_mode(mode))

    def get_save_config(self, mode: ModeKeys | str) -> SaveConfigMode:
        schedule = self.for_mode(mode)
        if schedule is None:
            raise ValueError(f"this SaveConfig has no schedule for {as_mode(mode).name}")
        return schedule

    def set_save_config(self, mode: ModeKeys | str, save_config_mode: SaveConfigMode | None) -> None:
        if not isinstance(save_config_mode, SaveConfigMode | None):
            raise TypeError(f"a mode's schedule must be a SaveConfigMode, not {save_config_mode!r}")
        self.mode_save_configs[as_mode(mode)] = save_config_mode

    def should_save_step(self, mode: ModeKeys | str, step_num: int) -> bool:
        return self.get_save_config(mode).should_save_step(step_num)

    def merge_default_save_config(self, default_save_config: SaveConfig) -> None:
        """Fill in the modes that were left out."""
        for mode in ModeKeys:
            default = default_save_config.for_mode(mode)
            if self.for_mode(mode) is None and default is not None:
                self.set_save_config(mode, default._copy())

    def to_json_dict(self) -> dict[str, Any]:
        schedules = {mode.name: self.for_mode(mode) for mode in ModeKeys}
        return {name: schedule.to_json_dict() if schedule else None for name, schedule in schedules.items()}

    def to_json(self) -> str:
        return _json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(
        cls, params: Mapping[Any, Any] | None, default_values: Mapping[Any, Any] | None = None
    ) -> SaveConfig | None:
        """From `{mode: {field: value}}`. `default_values` has the same form."""
        if params is None:
            return None
        defaults = {as_mode(mode): fields for mode, fields in (default_values or {}).items()}
        by_mode = {as_mode(mode): fields for mode, fields in _json.as_object(params, "save_config").items()}
        return cls({mode: SaveConfigMode.from_dict(by_mode[mode], defaults.get(mode)) for mode in by_mode})

    @classmethod
    def from_json(cls, json_str: str) -> SaveConfig | None:
        return cls.from_dict(_json.loads(json_str))

    @classmethod
    def from_save_config_mode(cls, save_config_mode: SaveConfigMode) -> SaveConfig:
        return cls({mode: save_config_mode._copy() for mode in ModeKeys})

    @classmethod
    def parse(cls, obj: SaveConfig | SaveConfigMode | Mapping[Any, SaveConfigMode] | None) -> SaveConfig:
        """Whichever way a schedule was given, as a SaveConfig."""
        if isinstance(obj, SaveConfig):
            return obj
        if isinstance(obj, SaveConfigMode):
            return cls.from_save_config_mode(obj)
        if obj is None or isinstance(obj, Mapping):
            return cls(obj)
        raise TypeError(f"save_config must be a SaveConfig or a dict of SaveConfigMode by mode, not {obj!r}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SaveConfig):
            return NotImplemented
        return self.to_json_dict() == other.to_json_dict()

    def __repr__(self) -> str:
        schedules = {mode.name.lower(): own for mode, own in self.mode_save_configs.items() if own}
        return f"SaveConfig({schedules})"


def inherit(config: SaveConfig, parent: SaveConfig | None) -> SaveConfig:
    """A copy of `config` that takes from `parent` every mode, and every field of a mode, that it lacks."""
    merged = SaveConfig({})
    for mode in ModeKeys:
        own, inherited = config.for_mode(mode), parent.for_mode(mode) if parent else None
        if own or inherited:
            merged.set_save_config(mode, (own or SaveConfigMode())._copy(inherited))
    return merged
