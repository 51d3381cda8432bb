"""All that a run is started with: its settings, and the arguments of `init` that only code can give."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from otel_ml.settings import SettingError, Settings, resolve
from otel_ml.store.launch import Hints, Origin

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.metrics.view import View
    from opentelemetry.trace import TracerProvider

    from otel_ml.diagnosis.rulebook import Rulebook
    from otel_ml.recording.sandbox import Sandbox


@dataclass(frozen=True)
class Options:
    settings: Settings
    origin: Origin = field(compare=False)
    views: tuple[View, ...] = ()
    tracer_provider: TracerProvider | None = None
    meter_provider: MeterProvider | None = None
    instrument: bool = True
    working_directory: str = field(default_factory=os.getcwd)  # The program may move before its first step.
    sandbox: Sandbox | None = None
    rulebook: Rulebook | None = field(default=None, init=False, compare=False)  # None for the default.

    @classmethod
    def of(cls, arguments: Mapping[str, Any], hints: Callable[[], Hints] = Hints) -> Options:
        """From the arguments of `init`, of which None means not given. Raises SettingError."""
        rest = dict(arguments)
        views = _checked_views(rest.pop("views", None))
        tracers = _checked(rest, "tracer_provider", "get_tracer", "a TracerProvider")
        meters = _checked(rest, "meter_provider", "get_meter", "a MeterProvider")
        rest.setdefault("instrument", True)
        instrument = _checked(rest, "instrument", "bit_length", "True or False")
        settings = resolve(rest)
        return cls(settings, Origin(settings.run_id, hints), views, tracers, meters, instrument)

    def __post_init__(self) -> None:
        """Raises SettingError."""
        if self.settings.rules or self.settings.custom_rules or self.settings.stop_on:
            from otel_ml.diagnosis.rulebook import rulebook

            object.__setattr__(self, "rulebook", rulebook(self.settings))


def _checked(arguments: dict[str, Any], key: str, attribute: str, allowed: str) -> Any:
    """Takes it out of `arguments`."""
    value = arguments.pop(key, None)
    if value is not None and not hasattr(value, attribute):
        raise SettingError(f"{key} must be {allowed}, not {value!r}")
    return value


def _checked_views(views: Any) -> tuple[View, ...]:
    if views is None:
        return ()
    from opentelemetry.sdk.metrics.view import View

    listed = tuple(views) if isinstance(views, Iterable) else (views,)
    if not all(isinstance(view, View) for view in listed):
        raise SettingError(f"views must be a list of opentelemetry.sdk.metrics.view.View, not {views!r}")
    return listed
