"""The options that choose and tune the rules, which `check` and `report` share."""

from __future__ import annotations

import argparse
import os
import re
from dataclasses import replace

from otel_ml.settings import SettingError, Settings, resolve, rules
from otel_ml.settings.given import Given

_VARIABLES = ("OTEL_ML_RULES", "OTEL_ML_CUSTOM_RULES", "OTEL_ML_CONFIG")


def add_rule_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rules", action="append", default=[], metavar="KEY=VALUE", help="set thresholds, or turn rules off")
    add(
        "--custom-rules",
        action="append",
        default=[],
        metavar="FILE",
        help="a file or module of your own rules",
    )
    add("--config", metavar="FILE", help="a config file, for its `rules` and `custom_rules`")


def rule_settings(arguments: argparse.Namespace) -> Settings:
    """Only diagnosis's: another variable that is wrong is no reason to refuse a check."""
    environ = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    try:
        settings = resolve({"config": arguments.config}, environ)
    except SettingError as error:
        raise SettingError(re.sub(r"^config\b(?= must)", "--config", str(error))) from None
    choices = [each for text in arguments.rules for each in rules.choices(Given("--rules", text))]
    custom = tuple(Given("--custom-rules", each) for each in arguments.custom_rules)
    return replace(
        settings, rules=(*settings.rules, *choices), custom_rules=custom or settings.custom_rules, stop_on=()
    )
