"""Stock exporters, chosen by the standard `OTEL_*` variables, and made safe to run beside a seeded program.

Everything that touches OpenTelemetry's internals is here.
"""

from __future__ import annotations

import logging
import os
import random
import sys
import threading
from importlib import import_module
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any, Literal

from opentelemetry import context

from otel_ml._faults import warn_once

Signal = Literal["traces", "metrics"]
FOLDER = "otel_ml"  # Our own exporters' name among the entry points.

_OTLP = {
    ("traces", "grpc"): ("grpc.trace_exporter", "OTLPSpanExporter"),
    ("traces", "http/protobuf"): ("http.trace_exporter", "OTLPSpanExporter"),
    ("metrics", "grpc"): ("grpc.metric_exporter", "OTLPMetricExporter"),
    ("metrics", "http/protobuf"): ("http.metric_exporter", "OTLPMetricExporter"),
}


def exporter_names(signal: Signal) -> list[str]:
    """What OTEL_TRACES_EXPORTER or OTEL_METRICS_EXPORTER lists; unset, `otlp` if there is an endpoint."""
    listed = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower()
    if not listed:
        return ["otlp"] if _otlp_variable(signal, "ENDPOINT") else []
    return [name for name in dict.fromkeys(map(str.strip, listed.split(","))) if name not in ("", "none")]


def exporter_class(signal: Signal, name: str) -> Any:
    """Raises LookupError if there is none."""
    if name == "otlp":
        guess = (
            "grpc" if _otlp_variable(signal, "ENDPOINT").rstrip("/").endswith(":4317") else "http/protobuf"
        )
        protocol = _otlp_variable(signal, "PROTOCOL").lower() or guess
        if (signal, protocol) not in _OTLP:
            raise LookupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")
        module, attribute = _OTLP[signal, protocol]
        return getattr(import_module(f"opentelemetry.exporter.otlp.proto.{module}"), attribute)
    for entry_point in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry_point.load()
    raise LookupError(f"no installed package provides an exporter of {signal} named {name!r}")


def describe(signal: Signal, name: str) -> str:
    """The destination in a few words, without the credentials that its address may hold."""
    if name != "otlp":
        return f"the {name} exporter"
    address = _otlp_variable(signal, "ENDPOINT").split("://")[-1].rpartition("@")[2]
    return f"OTLP at {address.split('/')[0].split('?')[0] or 'localhost'}"


def number(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        if (value := float(text or default)) > 0:
            return value
    except ValueError:
        pass
    warn_once(variable, f"{variable} must be a number above 0, not {text!r}; using {default:g}")
    return default


def _otlp_variable(signal: Signal, suffix: str) -> str:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{suffix}", "").strip()
    return own or os.environ.get(f"OTEL_EXPORTER_OTLP_{suffix}", "").strip()


def _on_our_thread() -> bool:
    return threading.current_thread().name.startswith("otel-ml ")


class _PrivateJitter:
    """Stands in for `random` in the OTLP exporters, which draw from it on every export, to time retries."""

    def __init__(self) -> None:
        self._own = random.Random()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own if _on_our_thread() else random, name)


class _SayOnce(logging.Filter):
    """Turns the exporters' line for every retry of ours into one warning."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or not _on_our_thread():
            return True
        destination = threading.current_thread().name.removeprefix("otel-ml ")
        warn_once(destination, f"cannot send {destination}: {record.getMessage()}")
        return False


_JITTER, _SAY_ONCE = _PrivateJitter(), _SayOnce()


def _otlp_modules() -> list[ModuleType]:
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("opentelemetry.exporter.otlp.")
    ]


def tame() -> None:
    """Call after building an exporter. The application's own exporters behave as before."""
    for module in _otlp_modules():
        if vars(module).get("random") is random:
            vars(module)["random"] = _JITTER
        for logger in vars(module).values():
            if isinstance(logger, logging.Logger):
                logger.addFilter(_SAY_ONCE)


def untame() -> None:
    for module in _otlp_modules():
        if vars(module).get("random") is _JITTER:
            vars(module)["random"] = random
        for logger in vars(module).values():
            if isinstance(logger, logging.Logger):
                logger.removeFilter(_SAY_ONCE)


def export(exporter: Any, batch: object) -> bool:
    """Export without an instrumented HTTP client tracing the export itself."""
    key = getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation")
    token = context.attach(context.set_value(key, True))
    try:
        return bool(exporter.export(batch).name == "SUCCESS")
    except Exception as error:  # Some versions let a refused connection through.
        destination = threading.current_thread().name.removeprefix("otel-ml ")
        warn_once(destination, f"cannot send {destination}: {error}")
        return False
    finally:
        context.detach(token)
