"""Settings from arguments, variables and a config file. Light enough to import at interpreter start-up."""

from otel_ml.settings.given import SettingError
from otel_ml.settings.resolution import Settings, enabled, resolve

__all__ = ["SettingError", "Settings", "enabled", "resolve"]
