"""What `doctor` finds out. It imports no framework."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import cache
from importlib import metadata, util
from typing import Any

import numpy
from opentelemetry.sdk.resources import Resource

from otel_ml import settings, tensors
from otel_ml._version import __version__
from otel_ml.adapters import misspellings, plugins
from otel_ml.adapters.registry import ADAPTERS, clash, is_disabled
from otel_ml.cli.installation import StartUp, broken_pins, start_up
from otel_ml.collections.reduction_config import reduction_names
from otel_ml.settings import SettingError, Settings
from otel_ml.settings.resolution import CONFIG_VARIABLES
from otel_ml.settings.values import nearest_existing
from otel_ml.store.layout import DEFAULT_PARENT
from otel_ml.telemetry import gpus
from otel_ml.telemetry.sending import stock, variables
from otel_ml.telemetry.sending.channels import ScrapeChannel, packager
from otel_ml.telemetry.sending.variables import FOLDER, OTLP, SCRAPE, SIGNALS, Misconfigured, Signal

_PATIENCE = 5.0
_MODES = ("train", "eval", "predict")
_BY_BUDGET = "by the time budget"
_KEYS = {"save_config": "save_interval", "reduction_config": "reductions"}  # As the user spells them.
_KERNELS = {
    "avx2": "avx2 (C)",
    "portable": "portable (C)",
    "numpy": "numpy (slower: built with no C compiler)",
}


def examine() -> dict[str, Any]:
    errors = list(variables.problems())
    resolved, enabled = Settings(), False
    try:
        resolved, enabled = settings.resolve({}), settings.enabled()
        if resolved.rules or resolved.custom_rules or resolved.stop_on:
            from otel_ml.diagnosis.rulebook import rulebook

            rulebook(resolved)
    except SettingError as error:
        errors.append(str(error))
    destinations = list(_destinations(resolved, errors))
    frameworks, starting = dict(_frameworks(resolved)), start_up()
    distributions = filter(None, (each["distribution"] for each in frameworks.values()))
    return {
        "versions": {
            "otel-ml": __version__,
            "Python": platform.python_version(),
            "OpenTelemetry": metadata.version("opentelemetry-sdk"),
            "NumPy": numpy.__version__,
        },
        "start_up": {"automatic": starting is StartUp.AUTOMATIC, "note": starting.value},
        "broken_pins": list(broken_pins(dict.fromkeys(distributions))),
        "settings": dict(_settings(resolved, enabled)),
        "variables": dict(variables.in_force()),
        "frameworks": frameworks,
        "kernel": _KERNELS[tensors.kernel_name()],
        "gpus": gpus.describe(),
        "destinations": destinations,
        "warnings": misspellings.find(resolved),
        "errors": list(dict.fromkeys(errors)),
    }


def _settings(resolved: Settings, enabled: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    source = "OTEL_ML_ENABLED" if variables.text("OTEL_ML_ENABLED") else "default"
    yield "enabled", {"value": enabled, "source": source}
    variable = next(filter(variables.text, CONFIG_VARIABLES), None)
    yield "config", {"value": variable and variables.text(variable), "source": variable or "default"}
    readable = {
        "collections": [each.name for each in resolved.collections],
        "include_regex": list(resolved.include_regex),
        "save_config": _save_interval(resolved),
        "reduction_config": list(reduction_names(kept)) if (kept := resolved.reduction_config) else [],
        "trace_interval": resolved.trace_interval or _BY_BUDGET,
        "hyperparameters": sorted(resolved.hyperparameters),  # Not their values, which may be secrets.
        "disabled_adapters": sorted(resolved.disabled_adapters),
        "profile_steps": (steps := resolved.profile_steps) and f"{steps[0]}-{steps[-1]}",
        "rules": [f"{key}={given.value}" for key, given in resolved.rules],
        "custom_rules": [str(given.value) for given in resolved.custom_rules],
        "stop_on": [str(given.value) for given in resolved.stop_on],
    }
    for name in (field.name for field in fields(Settings) if field.compare):
        value = readable.get(name, getattr(resolved, name))
        yield _KEYS.get(name, name), {"value": value, "source": resolved.sources.get(name, "default")}


def _save_interval(resolved: Settings) -> object:
    """One number, or one for each mode where they differ."""
    if (config := resolved.save_config) is None:
        return _BY_BUDGET
    intervals = {mode: each.save_interval for mode in _MODES if (each := config.for_mode(mode))}
    are_alike = len(intervals) == len(_MODES) and len(set(intervals.values())) == 1
    return intervals["train"] if are_alike else intervals or _BY_BUDGET


def _frameworks(resolved: Settings) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, entry in ADAPTERS.items():
        if found := next(filter(None, map(_installed, entry.modules)), None):
            yield name, {**found, "adapter": "disabled" if is_disabled(name, resolved) else "on"}
    for plugin in plugins.installed():
        state = "disabled" if is_disabled(plugin.name, resolved) else "on"
        if (reason := clash(plugin)) is not None:
            unused = {"distribution": None, "version": "-", "adapter": f"not used: {reason}"}
            yield f"{plugin.name} ({plugin.distribution})", unused
        elif found := _installed(plugin.name):
            yield plugin.name, {**found, "adapter": f"{state}, from {plugin.distribution}"}


def _installed(module: str) -> dict[str, Any] | None:
    package = module.partition(".")[0]
    if package not in sys.modules and util.find_spec(package) is None:
        return None
    try:
        distribution, version = package, metadata.version(package)
    except metadata.PackageNotFoundError:  # `tensorflow` may come from `tensorflow-cpu`.
        if not (distribution := next(iter(_providers().get(package, ())), "")):
            return {"distribution": None, "version": "unknown version"}
        version = metadata.version(distribution)
    return {"distribution": distribution, "version": version}


_providers = cache(metadata.packages_distributions)  # It reads every installed package's list of files.


def _destinations(resolved: Settings, errors: list[str]) -> Iterator[dict[str, Any]]:
    if variables.text("OTEL_SDK_DISABLED").lower() == "true":
        yield _row("all", "nowhere", note="OTEL_SDK_DISABLED is true, so nothing is recorded")
        return
    listed = [(signal, name) for signal in SIGNALS for name in variables.exporter_names(signal)]
    remote = [each for each in listed if each[1] != FOLDER]
    with ThreadPoolExecutor(len(SIGNALS)) as pool:
        yield from pool.map(lambda each: _ask(each[0], each[1], errors), remote)
    if resolved.out_dir or remote != listed or not remote:
        folder = resolved.out_dir or os.path.join(DEFAULT_PARENT, resolved.run_id or "<run id>")
        yield _row("files", folder, False, why) if (why := _unwritable(folder)) else _row("files", folder)


def _ask(signal: Signal, name: str, errors: list[str]) -> dict[str, Any]:
    try:
        if (signal, name) == ("metrics", SCRAPE):
            return _try_serving()
        if name != OTLP:
            stock.exporter_class(signal, name)
            return _row(signal, f"the {name} exporter")
        endpoint = variables.endpoint(signal)
        link = stock.otlp_link(replace(endpoint, timeout=min(endpoint.timeout, _PATIENCE)))
    except Misconfigured as error:
        errors.append(str(error))
        return _row(signal, name, False, str(error))
    answer = link.send(packager(signal, Resource({}))([]))
    link.close()
    note = answer.explain(signal) if answer.cause else ""
    return _row(signal, f"{endpoint.shown} by {endpoint.protocol}", answer.cause is None, note)


def _try_serving() -> dict[str, Any]:
    to = "/metrics on {}:{}".format(*variables.scrape_address(0))
    try:
        ScrapeChannel(0, Resource({}), lambda: None).close(0)
    except Misconfigured as error:  # No bad setting, if a run that is under way has the port.
        return _row("metrics", to, False, str(error))
    return _row("metrics", to)


def _unwritable(folder: str) -> str:
    if "://" in folder:
        return "" if util.find_spec("boto3") else "S3 needs boto3: pip install 'otel-ml[s3]'"
    nearest = nearest_existing(os.path.abspath(folder))
    is_writable = os.path.isdir(nearest) and os.access(nearest, os.W_OK)
    return "" if is_writable else f"{nearest} is no writable folder"


def _row(signal: str, to: str, accepted: bool | None = None, note: str = "") -> dict[str, Any]:
    return {"signal": signal, "to": to, "accepted": accepted, "note": note}
