"""What `doctor` finds out. It imports no framework."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata, util
from typing import Any

from opentelemetry.sdk.resources import Resource

from otel_ml import settings, tensors
from otel_ml._version import __version__
from otel_ml.adapters.registry import ADAPTERS, is_disabled
from otel_ml.settings import SettingError, Settings
from otel_ml.telemetry import system
from otel_ml.telemetry.sending import stock, variables
from otel_ml.telemetry.sending.channels import ScrapeChannel, packager
from otel_ml.telemetry.sending.variables import FOLDER, OTLP, SCRAPE, SIGNALS, Misconfigured, Signal

_PATIENCE = 5.0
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
    return {
        "versions": {
            "otel-ml": __version__,
            "Python": platform.python_version(),
            "OpenTelemetry": _version("opentelemetry-sdk"),
            "NumPy": _version("numpy"),
        },
        "settings": dict(_settings(resolved, enabled)),
        "variables": dict(variables.in_force()),
        "frameworks": dict(_frameworks(resolved)),
        "kernel": _KERNELS[tensors.kernel_name()],
        "gpus": system.describe_gpus(),
        "destinations": destinations,
        "errors": list(dict.fromkeys(errors)),
    }


def _settings(resolved: Settings, enabled: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    yield (
        "enabled",
        {"value": enabled, "source": "OTEL_ML_ENABLED" if variables.text("OTEL_ML_ENABLED") else "default"},
    )
    schedule = resolved.save_config
    intervals = {
        m: s.save_interval for m in ("train", "eval", "predict") if schedule and (s := schedule.for_mode(m))
    }
    alike = len(intervals) == 3 and len(set(intervals.values())) == 1
    values = {
        "out_dir": resolved.out_dir,
        "run_id": resolved.run_id,
        "collections": [each.name for each in resolved.collections],
        "include_regex": list(resolved.include_regex),
        "save_config": intervals["train"] if alike else intervals or "by the time budget",
        "reduction_config": list(resolved.reduction_config.names) if resolved.reduction_config else [],
        "trace_interval": resolved.trace_interval or "by the time budget",
        "hyperparameters": sorted(resolved.hyperparameters),  # Not their values, which may be secrets.
        "disabled_adapters": sorted(resolved.disabled_adapters),
        "quiet": resolved.quiet,
        "upload_timeout": resolved.upload_timeout,
        "max_series": resolved.max_series,
        "find_origin": resolved.find_origin,
        "rules": [f"{key}={given.value}" for key, given in resolved.rules],
        "custom_rules": [str(given.value) for given in resolved.custom_rules],
        "stop_on": [str(given.value) for given in resolved.stop_on],
        "profile_steps": (steps := resolved.profile_steps) and f"{steps[0]}-{steps[-1]}",
    }
    for field, value in values.items():
        key = {"save_config": "save_interval", "reduction_config": "reductions"}.get(field, field)
        yield key, {"value": value, "source": resolved.sources.get(field, "default")}


def _frameworks(resolved: Settings) -> Iterator[tuple[str, dict[str, str]]]:
    for name, entry in ADAPTERS.items():
        packages = (module.partition(".")[0] for module in entry.modules)
        if package := next((each for each in packages if each in sys.modules or util.find_spec(each)), None):
            yield (
                name,
                {
                    "version": _version(package),
                    "adapter": "disabled" if is_disabled(name, resolved) else "on",
                },
            )


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # `tensorflow` may come from `tensorflow-cpu`.
        return next(map(metadata.version, metadata.packages_distributions().get(name, ())), "unknown version")


def _destinations(resolved: Settings, errors: list[str]) -> Iterator[dict[str, Any]]:
    if variables.text("OTEL_SDK_DISABLED").lower() == "true":
        yield _row("all", "nowhere", note="OTEL_SDK_DISABLED is true, so nothing is recorded")
        return
    listed = [(signal, name) for signal in SIGNALS for name in variables.exporter_names(signal)]
    remote = [each for each in listed if each[1] != FOLDER]
    with ThreadPoolExecutor(len(SIGNALS)) as pool:
        yield from pool.map(lambda each: _ask(each[0], each[1], errors), remote)
    if resolved.out_dir or remote != listed or not remote:
        folder = resolved.out_dir or os.path.join("otel-ml-runs", resolved.run_id or "<run id>")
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
    nearest = os.path.abspath(folder)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    return (
        "" if os.path.isdir(nearest) and os.access(nearest, os.W_OK) else f"{nearest} is no writable folder"
    )


def _row(signal: str, to: str, accepted: bool | None = None, note: str = "") -> dict[str, Any]:
    return {"signal": signal, "to": to, "accepted": accepted, "note": note}
