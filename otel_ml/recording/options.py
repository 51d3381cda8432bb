"""All that a recorder is started with."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from otel_ml.settings import Settings
from otel_ml.store.launch import Origin

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.metrics.view import View
    from opentelemetry.trace import TracerProvider

    from otel_ml.diagnosis.rulebook import Rulebook


@dataclass(frozen=True)
class Options:
    settings: Settings
    origin: Origin = field(compare=False)
    views: tuple[View, ...] = ()
    tracer_provider: TracerProvider | None = None
    meter_provider: MeterProvider | None = None
    instrument: bool = True
    working_directory: str = field(default_factory=os.getcwd)  # The program may move before its first step.
    rulebook: Rulebook | None = field(default=None, init=False, compare=False)  # None for the default.

    def __post_init__(self) -> None:
        """Raises SettingError."""
        if self.settings.rules or self.settings.custom_rules or self.settings.stop_on:
            from otel_ml.diagnosis.rulebook import rulebook

            object.__setattr__(self, "rulebook", rulebook(self.settings))
